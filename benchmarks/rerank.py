"""Reranking throughput and agreement, against sentence-transformers on CPU torch, which must be installed.

python benchmarks/rerank.py "warmlm=warmlm serve --rerank-model MODEL --threads 2 --port {port}"
"""

import numpy as np
from encoders import MANUAL, Reference, rate_of
from harness import Server, interleave, parser_for, running
from sentence_transformers import CrossEncoder

QUERY = "How is an exception caught?"


def scores(server: Server, documents: list[str]) -> np.ndarray:
    if isinstance(server, Reference):
        return server.model.predict([(QUERY, document) for document in documents])
    results = server.post("/v1/rerank", query=QUERY, documents=documents)["results"]
    return np.array([each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])])


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    reference = Reference(CrossEncoder(arguments.model, device="cpu"), arguments.threads)
    passages = [MANUAL[500 * index : 500 * (index + 1)] for index in range(100)]

    def measure(server: Server) -> dict[str, float]:
        return {"passages/s": rate_of(lambda: len(scores(server, passages)))}

    with running(arguments.servers, warm_up=lambda server: scores(server, ["Hello"])):
        theirs = scores(reference, passages)
        for server in arguments.servers:
            print(f"{server.name}: largest difference {np.abs(scores(server, passages) - theirs).max():.6f}")
        interleave([*arguments.servers, reference], arguments.rounds, measure)


if __name__ == "__main__":
    main()
