"""Downloads the trained models that the tests use, so that CI can do it while the kernels compile."""

from warmlm.models.store.resolver import open_checkpoint

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
)

for model in MODELS:
    print(open_checkpoint(model).path)
