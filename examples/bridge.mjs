// Asks a model one question through `warmlm bridge`.
// Usage: node bridge.mjs MODEL QUESTION
import { spawn } from "node:child_process";
import { createInterface } from "node:readline";

const [model, question] = process.argv.slice(2);
const bridge = spawn("warmlm", ["bridge"], { stdio: ["pipe", "pipe", "inherit"] });
const waiting = new Map();
let lastId = 0;

createInterface({ input: bridge.stdout }).on("line", (line) => {
  const { id, result, error, event, data } = JSON.parse(line);
  const call = waiting.get(id);
  if (!call || event === "progress") return;
  if (event === "token") return call.onToken(data.token);
  waiting.delete(id);
  if (error) call.reject(new Error(error.message));
  else call.resolve(result ?? data);
});

function call(method, params, onToken) {
  return new Promise((resolve, reject) => {
    waiting.set(++lastId, { resolve, reject, onToken });
    bridge.stdin.write(JSON.stringify({ id: lastId, method, params }) + "\n");
  });
}

try {
  await call("load", { model });
  const { text } = await call("apply_chat_template", { messages: [{ role: "user", content: question }] });
  const reply = await call("generate", { prompt: text, max_tokens: 64 }, (token) => process.stdout.write(token));
  console.log(`\n[${reply.generation_tokens} tokens, ${reply.finish_reason}]`);
} finally {
  bridge.stdin.end();
}
