"""Downloads the trained models that the tests use, so that CI can do it while the kernels compile."""

from warmlm.models.locate import open_checkpoint

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
)

for model in MODELS:
    print(open_checkpoint(model).path)
