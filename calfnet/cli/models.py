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
    from calfnet.models.architectures import is_architecture
    from calfnet.models.detector import new_detector, size_of
    from calfnet.models.weights import load_detector
    from calfnet.store.registry import resolve_model

    if is_architecture(model):
        detector = new_detector(model, [str(index) for index in range(classes or 80)])
    elif classes:
        raise click.UsageError("--classes goes with an architecture's name; a model has its own.")
    else:
        detector = load_detector(resolve_model(model))
    size = size_of(detector)
    facts = {
        key: getattr(detector, key) for key in ("architecture", "classes", "imgsz", "synthetic")
    }
    text = f"{detector.architecture}: {size['params']:,} parameters, {size['gflops']:.1f} GFLOPs"
    if not is_architecture(model):
        text += f"\nimgsz {detector.imgsz}; classes: {', '.join(detector.classes)}"
    emit({**size, **facts}, text + "\nTrained on synthetic data." * detector.synthetic, as_json)
