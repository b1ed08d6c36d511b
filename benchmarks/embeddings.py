"""Embedding throughput and agreement, against sentence-transformers on CPU torch, which must be installed.

python benchmarks/embeddings.py "warmlm=warmlm serve --embedding-model MODEL --threads 2 --port {port}"
"""

import base64
from functools import partial

import numpy as np
from encoders import MANUAL, Reference, rate_of
from harness import Server, interleave, parser_for, running
from sentence_transformers import SentenceTransformer


def embed(server: Server, texts: list[str]) -> np.ndarray:
    if isinstance(server, Reference):
        return server.model.encode(texts)
    reply = server.post("/v1/embeddings", input=texts, encoding_format="base64")
    return np.array([np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in reply["data"]])


def embed_all(server: Server, batches: list[list[str]]) -> int:
    return sum(len(embed(server, batch)) for batch in batches)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    reference = Reference(SentenceTransformer(arguments.model, device="cpu"), arguments.threads)
    fits = lambda text: len(reference.model.tokenizer.encode(text)) <= reference.model.max_seq_length  # noqa: E731
    sentences = list(filter(fits, dict.fromkeys(each for each in MANUAL.split(". ") if 20 < len(each) < 300)))[:512]
    passages = list(filter(fits, (MANUAL[start : start + 800] for start in range(0, 200_000, 800))))[:128]
    work = {"sentences": [sentences], "passages": [passages], "single queries": [[each] for each in sentences[:128]]}

    def measure(server: Server) -> dict[str, float]:
        return {f"{name}, texts/s": rate_of(partial(embed_all, server, batches)) for name, batches in work.items()}

    with running(arguments.servers, warm_up=lambda server: embed(server, ["Hello"])):
        theirs = embed(reference, sentences + passages)
        for server in arguments.servers:
            ours = embed(server, sentences + passages)
            cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
            print(f"{server.name}: least cosine {cosines.min():.7f} over {len(cosines)} texts")
        interleave([*arguments.servers, reference], arguments.rounds, measure)


if __name__ == "__main__":
    main()
