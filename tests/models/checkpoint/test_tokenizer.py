import codecs
import gc
import weakref

import pytest
from support.loaded import change_json
from support.tiny import CHATML, write_tokenizer

from warmlm.chat.messages import Conversation, Message, Tool
from warmlm.chat.prompts.prompter import Prompter
from warmlm.errors import StartupError
from warmlm.models.checkpoint.tokenizer import load_tokenizer
from warmlm.models.store.resolver import open_checkpoint
from warmlm.settings import Settings

TOKENS = ("<|done|>", "<|user|>")


def turns(reply):
    """A template that writes a reply in this way."""
    return (
        "{% for m in messages %}{% if m.role == 'user' %}<|user|>{{ m.content }}{% else %}"
        + reply
        + "{% endif %}{% endfor %}"
    )


def tokenizer_of(folder, **options):
    return load_tokenizer(open_checkpoint(str(folder)), Settings(**options))


@pytest.mark.parametrize(
    ("reply", "more", "ends"),
    [
        ("{{ m.content }}<|end|>\n", ("<|end|>",), ["<|end|>"]),  # Phi-3
        ("{{ m.content }}\n<|done|>", (), ["<|done|>"]),
        ("{{ m.content }}", (), ["<|user|>"]),  # GLM
        ("{{ m.content }}<|end|>", ("<|end|>", "<|channel|>"), []),  # gpt-oss
        ("{{ m.reasoning_content }}<|done|>{{ m.content }}<|done|>", (), []),  # it closes thoughts too
        ("{{ m.content }}<|done|><|im_end|>", (), []),  # Command R, whose stated end follows
    ],
)
def test_the_template_shows_which_token_ends_a_reply(folder, reply, more, ends):
    vocabulary = tokenizer_of(write_tokenizer(folder, turns(reply), TOKENS + more)).vocabulary
    assert [text for text in TOKENS + more if vocabulary.added[text] in vocabulary.eos] == ends


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        ("<|fim_pad|> <|repo_name|> <|file_sep|>", "<|fim_prefix|> <|fim_middle|> <tool_call>"),  # Qwen
        ("<|end|> </s>", "<|user|> <|assistant|>"),  # Phi-3
        ("<|return|> <|call|>", "<|end|> <|channel|> <|start|>"),  # gpt-oss
        ("<|calls|> <|flush|>", "<|end|> <|begin|>"),  # Solar Open
        ("<eos> <end_of_turn>", "</s> <start_of_turn> <pad>"),  # Gemma 3
        ("<eos> <turn|> <|tool_response>", "</s> <channel|> <tool_call|>"),  # Gemma 4
        ("<|user|> <|observation|>", "<|assistant|>"),  # GLM
        ("[EOS] [EOT] [PAD]", "[BOS]"),  # Kimi
    ],
)
def test_each_familys_end_tokens_are_known_by_name(folder, ends, others):
    tokens = (*ends.split(), *others.split())
    vocabulary = tokenizer_of(write_tokenizer(folder, special=tokens)).vocabulary
    assert [text for text in tokens if vocabulary.added[text] in vocabulary.eos] == ends.split()


def test_the_end_of_a_thought_is_no_end_even_if_the_files_state_it(folder):
    write_tokenizer(folder, special=("<|end|>", "<|return|>", "<|call|>"))
    closer = tokenizer_of(folder).vocabulary.added["<|end|>"]
    change_json(folder / "config.json", eos_token_id=closer)
    assert closer not in tokenizer_of(folder).vocabulary.eos


def test_a_template_from_a_windows_editor_is_the_same(folder, tmp_path):
    change_json(folder / "tokenizer_config.json", chat_template=None)
    path = folder / "chat_template.jinja"
    path.write_bytes(codecs.BOM_UTF8 + CHATML.replace("\n", "\r\n").encode())
    assert tokenizer_of(folder).template.source == tokenizer_of(folder, chat_template=path).template.source == CHATML


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (b" \n", "empty"),
        (b"Hello", "leaves the user's message out"),
        (CHATML.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_template_that_cannot_work_is_refused(folder, tmp_path, data, words):
    (tmp_path / "mine.jinja").write_bytes(data)
    with pytest.raises(StartupError, match=f"mine.jinja.*{words}"):
        tokenizer_of(folder, chat_template=tmp_path / "mine.jinja")


def test_a_checkpoint_without_a_template_is_reported(folder, caplog):
    change_json(folder / "tokenizer_config.json", chat_template=None)
    tokenizer_of(folder)
    assert caplog.text.count("no chat template") == 1
    (folder / "chat_template.jinja").touch()
    with pytest.raises(StartupError, match="empty"):
        tokenizer_of(folder)


def test_nothing_global_keeps_a_tokenizer_or_its_template(folder):
    tokenizer = tokenizer_of(folder)
    prompter = Prompter(tokenizer.vocabulary, tokenizer.template, context=4096)
    tool = Tool("f", "f", {"type": "object", "properties": {"a": {"type": "string", "pattern": "a+"}}}, strict=True)
    assert prompter.chat(Conversation((Message("user", "ab"),), tools=(tool,))).grammar
    parts = (tokenizer.vocabulary, tokenizer.vocabulary.tokenizer, tokenizer.template.traits.convention.render)
    references = [weakref.ref(part) for part in parts]
    del tokenizer, prompter, parts
    gc.collect()
    assert [reference() for reference in references] == [None, None, None]
