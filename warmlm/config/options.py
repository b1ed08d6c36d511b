"""Lists every option: the flags, which the config file's [server] table has too, and the keys of a model's table."""

from dataclasses import dataclass

from warmlm.config import values
from warmlm.config.values import one_of, size, switch, within
from warmlm.machine import user_path

_SECONDS = within(float, 0.001, 10**7)


@dataclass(frozen=True)
class Flag:
    names: str  # the first, with underscores, is the field of `Settings`
    value: str  # as the help shows it
    parse: values.Parser
    help: str

    @property
    def name(self) -> str:
        return self.names.split()[0]

    @property
    def field(self) -> str:
        return self.name.removeprefix("--").replace("-", "_")


GROUPS = {
    "listening": [
        Flag("--host", "HOST", str, "address to listen on (127.0.0.1)"),
        Flag("--port", "PORT", within(int, 0, 65535), "port to listen on (8080; 0 picks one)"),
        Flag("--unix-socket", "PATH", user_path, "listen here, and not on TCP"),
        Flag("--api-key", "KEY", str, "key that clients must send"),
        Flag("--request-timeout", "SECONDS", _SECONDS, "end a request with 504 after this long"),
        Flag("--shutdown-grace", "SECONDS", within(float, 0, 10**7), "time for open requests to end at a stop (8)"),
        Flag("--allow-origin", "ORIGIN", values.names, "web origins to allow beside local ones; * for all"),
        Flag("--allow-host", "NAME", values.names, "host names to answer to on loopback; * for all"),
        Flag(
            "--log-level", "LEVEL", one_of("debug", "info", "warning", "error"), "debug, info, warning or error (info)"
        ),
    ],
    "model": [
        Flag("--model --target", "MODEL", str, "the same as MODEL"),
        Flag("--embedding-model", "MODEL", str, "serve /v1/embeddings with this, beside MODEL or alone"),
        Flag("--rerank-model", "MODEL", str, "serve /v1/rerank with this, beside MODEL or alone"),
        Flag("--tokenizer", "MODEL", str, "take the tokenizer from here"),
        Flag("--revision", "REV", str, "branch, tag or commit on the Hub"),
        Flag("--adapter", "[NAME=]PATH", values.adapter, "LoRA adapter for all requests, or for those that name it"),
        Flag("--idle-unload", "SECONDS", _SECONDS, "free a model after this long without work"),
        Flag("--chat-template", "FILE", user_path, "Jinja template to use in place of the model's"),
        Flag("--quantize", "BITS", one_of(3, 4, 5, 6, 8), "quantise the weights to 3, 4, 5, 6 or 8 bits"),
        Flag(
            "--quantize-effort", "none|high", one_of("none", "high"), "high calibrates on sample text; none only rounds"
        ),
        Flag("--kv-bits", "8|4", one_of(8, 4), "quantise the KV cache, for a longer context in the same memory"),
        Flag("--max-seq-len", "N", within(int, 2), "context length (the model's)"),
        Flag("--no-mmap", "", switch, "save disk: pack the weights in memory at each start, and keep no file of them"),
        Flag("--text-only", "", switch, "leave a model's vision encoder unloaded"),
        Flag("--trust-remote-code", "", switch, "run Python code that comes with the model"),
    ],
    "several models": [
        Flag("--config", "FILE", user_path, "TOML file of flags and models (~/.config/warmlm/config.toml)"),
        Flag("--models-dir", "PATH", user_path, "serve every model in this folder"),
        Flag("--library", "", switch, "serve every model that is downloaded"),
        Flag("--allow-pull", "", switch, "let clients download, create and delete models, through Ollama's API"),
    ],
    "prompts": [
        Flag("--system", "TEXT", str, "system prompt for chats that bring none"),
        Flag("--truncate", "", switch, "cut input that is too long, and don't refuse it"),
    ],
    "compute": [
        Flag(
            "--device", "auto|cpu|gpu", one_of("auto", "cpu", "gpu", synonyms={"metal": "gpu"}), "where to run (auto)"
        ),
        Flag("--threads --nthreads", "N", within(int, 1, 1024), "threads of the CPU kernels (the usable cores)"),
        Flag("--sock", "PATH", user_path, "generate with the outside engine on this Unix socket"),
        Flag("--parallel", "N", within(int, 1, 256), "replies that a model generates at once (8)"),
        Flag("--memory-limit", "SIZE", size, "memory for the whole process (90%% of the machine, or what is free)"),
        Flag("--workers", "HOST:PORT", values.addresses, "machines that run `warmlm worker`, to share the model with"),
        Flag("--distributed-backend", "NAME", one_of("ring", "jaccl", "nccl"), "ring, jaccl or nccl (ring)"),
    ],
    "sampling defaults": [
        Flag("--temperature", "T", within(float, 0, 100), "(the model's)"),
        Flag("--top-p --topp", "P", within(float, 0, 1), "(the model's)"),
        Flag("--top-k", "K", within(int, 0), "(the model's; 0 is no limit)"),
        Flag("--min-p", "P", within(float, 0, 1), "(the model's)"),
        Flag("--seed", "N", within(int, -(2**63)), "(a new one for each request)"),
    ],
    "prefix cache": [
        Flag("--cache-memory", "SIZE", size, "budget in memory (a quarter of what the weights leave)"),
        Flag("--cache-disk", "SIZE", size, "budget on disk (5G; 0 is off)"),
        Flag("--cache-dir", "PATH", user_path, "folder on disk (warmlm, in the user's cache folder)"),
    ],
    "speculative decoding": [
        Flag("--draft", "auto|learned|lookup|mtp|none|MODEL", str, "where drafts come from (auto)"),
        Flag("--block-size", "N", within(int, 2, 64), "most tokens that one reply verifies in a pass"),
    ],
}
FLAGS = [flag for flags in GROUPS.values() for flag in flags]

_PER_MODEL_FLAGS = (
    "model revision tokenizer chat_template quantize quantize_effort kv_bits max_seq_len truncate system text_only "
    "no_mmap trust_remote_code idle_unload parallel temperature top_p top_k min_p seed draft block_size"
)
# The keys of a model's table that have one value, by the field of `Settings`.
MODEL_KEYS: dict[str, values.Parser] = {
    **{flag.field: flag.parse for flag in FLAGS if flag.field in _PER_MODEL_FLAGS.split()},
    "adapter": user_path,
    "max_tokens": values.token_cap,
    "presence_penalty": within(float, -2, 2),
    "frequency_penalty": within(float, -2, 2),
    "repetition_penalty": within(float, 0.01, 100),
    "repeat_last_n": within(int, -1, 2**31),
}
