"""The card of an adapter's folder, with the code that loads it."""

from fedpriv.data.text.chats import is_chat
from fedpriv.features.pooling import MEAN
from fedpriv.features.record import PIXELS, FeatureRecord
from fedpriv.runs.export.fronts import front_for
from fedpriv.runs.export.trained import TrainedRun, listed, literal, python_block

HEAD_FILE = "head.safetensors"
_LOAD = "model = peft.PeftModel.from_pretrained(base, folder).eval()"


def _header(record: FeatureRecord) -> str:
    """The hub reads this. It refuses a base that is not one of its own."""
    base = f"base_model: {record.name}\n" if record.revision else ""
    return f"---\nlibrary_name: peft\n{base}tags: [lora, fedpriv]\n---\n\n"


def _source(record: FeatureRecord) -> str:
    return literal(record.name) + (f', revision="{record.revision}"' if record.revision else "")


def of_language_model(trained: TrainedRun, record: FeatureRecord) -> str:
    source, tokenizer = _source(record), record.hub_model().tokenizer()
    text = literal(tokenizer.bos_token or tokenizer.eos_token or "")
    if not is_chat(trained.schema.raw):
        text += " + prompt"
    elif tokenizer.chat_template:
        turns = '[{"role": "user", "content": prompt}]'
        text = f"tokenizer.apply_chat_template({turns}, add_generation_prompt=True, tokenize=False)"
    else:
        text += ' + f"user:\\n{prompt}\\nassistant:\\n"'
    return _header(record) + trained.card(
        "It needs peft and transformers. `folder` is this one.",
        python_block(
            "import peft, transformers",
            "",
            f'base = transformers.AutoModelForCausalLM.from_pretrained({source}, dtype="float32")',
            _LOAD,
            f"tokenizer = transformers.AutoTokenizer.from_pretrained({source})",
            f"text = {text}",
            'inputs = tokenizer(text, add_special_tokens=False, return_tensors="pt")',
            "tokens = model.generate(**inputs, max_new_tokens=50)[0, inputs.input_ids.shape[1] :]",
            "answer = tokenizer.decode(tokens, skip_special_tokens=True)",
        ),
    )


def with_head(trained: TrainedRun, record: FeatureRecord) -> str:
    library, pooling = record.hub_model().library, _pooling(record)
    note = (
        f"`vectors` are the model's last layer, pooled by {listed(record.pooling or [MEAN])}, "
        f'without its first {record.unpooled_tokens or 0} tokens. `"own"` is `pooler_output`; for '
        "CLIP and its kin, that of `get_text_features` or `get_image_features`."
    )
    return _header(record) + trained.card(
        f"It needs peft and {library}. `folder` is this one, and `{HEAD_FILE}` is the new head.",
        python_block(
            f"import peft, safetensors.torch, torch, {library}",
            "",
            *_base(record),
            _LOAD,
            *pooling,
            f'head = safetensors.torch.load_file(f"{{folder}}/{HEAD_FILE}")',
            "vectors = torch.nn.functional.layer_norm(vectors, vectors.shape[1:], eps=1e-12)",
            'logits = vectors @ head["weight"].T + head["bias"]',
        ),
        *(f"`{own.name}`: {own.about}." for own in front_for(trained.schema, record).inputs),
        "" if pooling else note,
        _of_outputs(trained, f"`calibration` in `{HEAD_FILE}`"),
    )


def _base(record: FeatureRecord) -> list[str]:
    source = record.hub_model()
    if source.library != "timm":
        halved = record.kind != PIXELS and bool(source.config.get("is_encoder_decoder"))
        whole = f'transformers.AutoModel.from_pretrained({_source(record)}, dtype="float32")'
        return [f"base = {whole}" + ".get_encoder()" * halved]
    place = (
        f"hf-hub:{record.name}@{record.revision}" if record.revision else f"local-dir:{record.name}"
    )
    lines = [f"base = timm.create_model({literal(place)}, pretrained=True, num_classes=0)"]
    if side := record.image_size:
        lines += [
            'if hasattr(base, "set_input_size"):',
            f"    base.set_input_size(({side}, {side}))",
        ]
    return lines


def _pooling(record: FeatureRecord) -> list[str]:
    """The code for the usual kinds."""
    source = record.hub_model()
    if source.library == "timm":
        return ["vectors = model(pixel_values)"]
    if (record.pooling or (MEAN,)) != (MEAN,) or record.unpooled_tokens or source.has_towers:
        return []
    if record.kind == PIXELS:
        resized = ", interpolate_pos_encoding=True" * bool(record.image_size)
        return [
            f"states = model(pixel_values{resized}).last_hidden_state",
            "vectors = states.mean((2, 3)) if states.ndim == 4 else states.mean(1)",
        ]
    return [
        "states = model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state",
        "vectors = (states * attention_mask[..., None]).sum(1) / attention_mask.sum(1)[:, None]",
    ]


def of_own_model(trained: TrainedRun) -> str:
    return trained.card(
        "It needs peft, and `base`: a new model from your own code. The folder holds all its "
        "weights, but no preprocessing. The run's `model.json` describes that, and the other "
        "formats hold it.",
        python_block("import peft", "", _LOAD),
        _of_outputs(trained, "`calibration_map` in the run's `model.json`"),
    )


def _of_outputs(trained: TrainedRun, matrix: str) -> str:
    scale, shift = trained.schema.target_scale, trained.schema.target_shift
    if trained.schema.form.quantity:
        return f"The prediction is the output times {scale!r}, plus {shift!r}."
    if trained.calibration is None:
        return ""
    return f"To calibrate, multiply the probabilities by {matrix}, and project onto the simplex."
