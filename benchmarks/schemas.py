"""Whether replies fit their schemas, over a sample of JSONSchemaBench's data folder."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jsonschema
from harness import Server, parser_for, running


def outcome(server: Server, path: Path) -> str:
    schema = json.loads(path.read_bytes())
    form = {"type": "json_schema", "json_schema": {"name": "sample", "schema": schema}}
    ask = [{"role": "user", "content": "Write a short example as JSON."}]
    try:
        reply = server.chat(ask, 400, response_format=form, temperature=0.7, seed=1, repetition_penalty=1.15)
    except RuntimeError as error:
        print(f"refused {path.name}: {str(error)[:200]}")
        return "refused"
    if reply.finish_reason != "stop":
        return f"ended with {reply.finish_reason}"
    validator = jsonschema.validators.validator_for(schema)(schema)
    if error := next(validator.iter_errors(json.loads(reply.text)), None):
        print(f"invalid {path.name}: {error.message[:200]}")
    return "invalid" if error else "valid"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--count", type=int, default=200)
    arguments = parser.parse_args()
    paths = random.Random(0).sample(sorted(arguments.data.rglob("*.json")), arguments.count)
    with running(arguments.servers), ThreadPoolExecutor(8) as pool:
        for server in arguments.servers:
            print(server.name, dict(Counter(pool.map(partial(outcome, server), paths))))


if __name__ == "__main__":
    main()
