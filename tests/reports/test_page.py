from html.parser import HTMLParser
from xml.etree import ElementTree

from hypothesis import given, settings
from hypothesis import strategies as st

from fedpriv.reports import page
from fedpriv.reports.plots import Axis, Series, plot_svg

AWKWARD = '_<script>alert("x")</script> & $a^$ 日本'


def parse(html):
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(html)
    return tags, texts


def test_text_stays_text_in_every_block_and_nothing_is_fetched():
    svg = plot_svg([Series(AWKWARD, [1, 2], [3, 4])], Axis(AWKWARD), Axis("y"), AWKWARD)
    blocks = [
        page.heading(AWKWARD),
        page.paragraph(AWKWARD),
        page.bullets([AWKWARD]),
        page.facts([(AWKWARD, AWKWARD)]),
        page.folded(AWKWARD, page.preformatted(AWKWARD)),
        page.table([AWKWARD, "n"], [[AWKWARD, 12345]]),
        page.figures([(svg, AWKWARD)]),
    ]
    tags, texts = parse(page.page(AWKWARD, blocks))
    assert texts.count(AWKWARD) == 15
    assert "12,345" in texts
    assert not {"script", "link", "img"} & {tag for tag, _ in tags}
    links = [value for _, found in tags for name, value in found.items() if "href" in name]
    assert links and all(link.startswith("#") for link in links)


@settings(max_examples=6)
@given(st.text(), st.lists(st.none() | st.floats(-1e9, 1e9), max_size=4), st.booleans())
def test_any_label_and_any_gaps_give_valid_svg(label, values, log):
    series = [Series(label, range(len(values)), values, [None] * len(values))]
    svg = plot_svg(series, Axis(label, log=log), Axis("y", log=log))
    assert ElementTree.fromstring(svg).tag.endswith("svg")


def test_a_plot_repeats_byte_for_byte():
    arguments = [Series("a", [0, 1], [0.2, 0.4])], Axis("x", names=["p", "q"]), Axis("y")
    assert plot_svg(*arguments) == plot_svg(*arguments)
