"""`calfnet info`."""

import click

from calfnet.cli.output import emit, json_option


@click.command()
@click.argument("model")
@click.option("--classes", type=click.IntRange(1), help="For an architecture's name. Default: 80.")
@json_option
def info(model: str, classes: int | None, as_json: bool) -> None:
    """Parameters and GFLOPs of a model or an architecture, fused, at 640 x 640.

    Example: calfnet info yolov8n-p2 --classes 5
    """
    from calfnet.deploy.runtimes import facts_in
    from calfnet.models.architectures import is_architecture
    from calfnet.models.detector import facts_of, new_detector
    from calfnet.store.registry import resolve_model

    if is_architecture(model):
        facts = facts_of(new_detector(model, [str(index) for index in range(classes or 80)]))
    elif classes:
        raise click.UsageError("--classes goes with an architecture's name; a model has its own.")
    else:
        facts = facts_in(resolve_model(model))
    facts.pop("trained_on", None)  # Its hashes are for calfnet alone.
    text = "{architecture}: {params:,} parameters, {gflops:.1f} GFLOPs".format_map(facts)
    if not is_architecture(model):
        text += f"\nimgsz {facts['imgsz']}; classes: {', '.join(facts['classes'])}"
    emit(facts, text + "\nTrained on synthetic data." * facts["synthetic"], as_json)
