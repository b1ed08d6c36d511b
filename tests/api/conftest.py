import pytest
from support.servers import in_process
from support.tiny import THINKING

from warmlm.inference.loaded import LoadedModel

# It writes tools and calls itself, and keeps the reasoning of the current turn only, as most templates do.
AGENT = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% set turn = namespace(start=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set turn.start = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.index > turn.start %}<think>\n{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FIM_TOKENS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>")


@pytest.fixture(scope="session")
def client(tiny):
    with in_process(tiny()) as client:
        yield client


@pytest.fixture(scope="session")
def thinker(tiny):
    with in_process(tiny(template=THINKING)) as client:
        yield client


@pytest.fixture(scope="session")
def agent(tiny):
    """Gives a server whose model has tools, reasoning and FIM tokens, as a coding model does."""
    with in_process(tiny(template=AGENT, special=FIM_TOKENS)) as client:
        yield client


class Submitted(list):
    """Holds the requests that reached a model. `text` is the prompt of the last one."""

    text = ""


@pytest.fixture
def submitted(monkeypatch):
    requests = Submitted()
    submit = LoadedModel.submit

    def recording_submit(served, request, sink):
        requests.append(request)
        requests.text = served.prompter.vocabulary.decode(request.prompts[0].tokens)
        return submit(served, request, sink)

    monkeypatch.setattr(LoadedModel, "submit", recording_submit)
    return requests
