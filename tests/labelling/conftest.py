import pytest


@pytest.fixture(scope="session")
def hub_detector(tmp_path_factory):
    """A general detector that sees, in the middle of any image, 0.4 of a cow and 0.4 of a horse."""
    import torch
    from transformers import YolosConfig, YolosForObjectDetection, YolosImageProcessor

    names = ["cow", "horse", "truck", *(f"thing {number}" for number in range(60))]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = YolosConfig(**sizes, num_hidden_layers=1, id2label=dict(enumerate(names)))
    model = YolosForObjectDetection(config).requires_grad_(False)
    for head in (model.class_labels_classifier, model.bbox_predictor):
        head.layers[-1].weight.zero_()
    model.class_labels_classifier.layers[-1].bias.copy_(
        torch.tensor([0.4, 0.4, *[1e-9] * 61, 0.2]).log()
    )
    model.bbox_predictor.layers[-1].bias.zero_()
    model.save_pretrained(folder := tmp_path_factory.mktemp("hub"))
    YolosImageProcessor().save_pretrained(folder)
    return str(folder)
