"""`fedpriv deploy`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedpriv.cli.common import Json, Overrides, comma_list, print_json, print_table, progress
from fedpriv.cli.run import round_reporter, summary_rows

command = typer.Typer(help="Run a real federation in containers.", no_args_is_help=True)

Folder = Annotated[Path, typer.Argument(metavar="[DIR]", help="A deployment, or a bundle.")]
_DEFAULT = Path("deployment")


@command.command()
def init(
    source: Annotated[str, typer.Argument(metavar="FILE.toml|PRESET")],
    out: Annotated[Path, typer.Option(help="A new or empty folder.")] = _DEFAULT,
    nodes: Annotated[str, typer.Option(metavar="A,B,C", help="The nodes' names.")] = "a,b,c",
    server: Annotated[
        str | None,
        typer.Option(metavar="HOST[:PORT]", help="How other hosts reach this one."),
    ] = None,
    listen: Annotated[
        str,
        typer.Option(metavar="ADDRESS[:PORT]", help="Where to publish the nodes' port, 9092."),
    ] = "127.0.0.1",
    settings: Overrides = None,
    as_json: Json = False,
) -> None:
    """Write the keys, certificates, policies and Compose file."""
    from fedpriv.config import load_config, parse_overrides
    from fedpriv.deploy.layout import new_manifest
    from fedpriv.deploy.operator.setup import create

    manifest = new_manifest(comma_list(nodes, str, "--nodes"), server, listen)
    config = load_config(source, parse_overrides(settings or ()))
    deployment = create(config, out, manifest)
    if as_json:
        print_json({"folder": str(deployment.path), **manifest.model_dump(exclude={"format"})})
        return
    rows = [("folder", out), ("nodes", ", ".join(manifest.nodes)), ("server", manifest.server)]
    print_table(
        None, [*rows, ("listens on", manifest.listen), ("next", f"fedpriv deploy up {out}")]
    )


@command.command()
def up(
    folder: Folder = _DEFAULT,
    image: Annotated[str | None, typer.Option(help="Use this image, and build none.")] = None,
    base_image: Annotated[
        str | None,
        typer.Option(envvar="FEDPRIV_BASE_IMAGE", help="Build on this, not on slim Python."),
    ] = None,
    override: Annotated[
        Path | None, typer.Option(metavar="FILE.yml", help="A Compose file with your changes.")
    ] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Return once started.")] = False,
    as_json: Json = False,
) -> None:
    """Build, start, and follow the run to its end. An unfinished run is resumed."""
    from fedpriv.deploy import lifecycle
    from fedpriv.deploy.layout import Deployment

    deployment = Deployment.read(folder)
    began = lifecycle.start(deployment, image, base_image, override)
    if detach or not deployment.has_server:
        if not detach:
            lifecycle.await_connection(deployment, began)
        _show_status(folder, as_json)
        return
    with progress("round") as show:
        summary = lifecycle.follow_run(deployment, began, round_reporter(show))
    if as_json:
        print_json(summary)
    else:
        stop = f"fedpriv deploy down {folder}"
        print_table(None, [*summary_rows(summary), ("run folder", folder / "run"), ("next", stop)])
        print("", *summary["privacy"]["caveats"], sep="\n")


@command.command()
def down(folder: Folder = _DEFAULT, as_json: Json = False) -> None:
    """Stop and remove the containers. Keys, ledgers and the run stay."""
    from fedpriv.deploy.layout import Deployment
    from fedpriv.deploy.lifecycle import stop

    stop(Deployment.read(folder))
    _show_status(folder, as_json)


@command.command()
def status(folder: Folder = _DEFAULT, as_json: Json = False) -> None:
    """Show the containers, the run's progress, and the budget left at each node on this host."""
    if any("error" in node for node in _show_status(folder, as_json)["nodes"].values()):
        raise typer.Exit(1)


@command.command()
def bundle(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The deployment.")],
    node: Annotated[str, typer.Argument(metavar="NODE", help="The node to hand over.")],
    out: Annotated[Path, typer.Option(help="A new or empty folder.")],
    as_json: Json = False,
) -> None:
    """Move one node into a folder for its owner, who runs `fedpriv deploy up` on it."""
    from fedpriv.deploy.layout import Deployment
    from fedpriv.deploy.operator.bundle import hand_over_node

    own = hand_over_node(Deployment.read(folder), node, out)
    result = {"folder": str(own.path), "node": node, "server": own.manifest.server}
    if as_json:
        print_json(result)
    else:
        print_table(None, result.items())
        print("\nThe folder holds the node's key: pass it on privately, and keep no copy.")


def _show_status(folder: Path, as_json: bool) -> dict[str, Any]:
    from fedpriv.deploy.layout import Deployment
    from fedpriv.deploy.status import read_status

    result = read_status(Deployment.read(folder))
    if as_json:
        print_json(result)
        return result
    rows = list(result["services"].items()) or [("containers", "none")]
    if run := result["run"]:
        rounds = f"{run['round']} of {run['rounds']} rounds" if run["rounds"] else "not begun"
        rows.append(("run", rounds + ", finished" * run["finished"]))
    print_table(None, rows)
    nodes = result["nodes"]
    budgets = [_budget_row(name, node) for name, node in nodes.items() if "error" not in node]
    if budgets:
        print("\nWhat the client that has spent the most has left:")
        print_table(("node", "clients charged", "reports", "ε left", "δ left"), budgets)
    for name in (name for name in nodes if "error" in nodes[name]):
        print(f"\nnode {name}: {nodes[name]['error']}")
    return result


def _budget_row(name: str, node: dict[str, Any]) -> list[str]:
    left = [
        "no limit" if budget["cap"] is None else "{remaining:.4g} of {cap:.4g}".format(**budget)
        for budget in (node["epsilon"], node["delta"])
    ]
    return [name, f"{node['clients_charged']:,}", f"{node['reports']:,}", *left]
