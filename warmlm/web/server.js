// Requests to the server, with the key that it may ask for.

const dialog = document.getElementById("key-dialog");
const field = document.getElementById("key");
let asking = null;

// Resolves to whether the user gave one. Requests that are refused together share one question.
function askForKey(wrong) {
  asking ??= new Promise((resolve) => {
    document.getElementById("key-error").textContent = wrong ? "That key was refused." : "";
    field.value = dialog.returnValue = "";
    dialog.onclose = () => {
      if (dialog.returnValue) sessionStorage.apiKey = field.value.trim();
      asking = null;
      resolve(Boolean(dialog.returnValue));
    };
    dialog.showModal();
  });
  return asking;
}

export async function request(path, options = {}, mayAsk = true) {
  for (;;) {
    const key = sessionStorage.apiKey;
    const headers = { Accept: "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
    const response = await fetch(path, { ...options, headers });
    if (response.status !== 401) return response;
    if (key === sessionStorage.apiKey && !(mayAsk && (await askForKey(Boolean(key))))) return response;
  }
}

// Gives each chunk of a streamed chat completion. Throws the server's own words.
export async function* complete(messages, signal) {
  const body = JSON.stringify({ messages, stream: true, stream_options: { include_usage: true } });
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  if (!response.ok) {
    const reply = await response.json().catch(() => ({}));
    throw new Error(reply.error?.message ?? `The server answered ${response.status}.`);
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the reply ended.");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
