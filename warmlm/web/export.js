// Saves conversations as files: one as Markdown, or all of them with every branch as JSON.

import { dataUrl, quoteFile } from "./attachments.js";
import * as database from "./database.js";
import { element } from "./dom.js";

// It has the shown branch, without the reasoning. Images are named, and not embedded.
export function exportMarkdown(conversation) {
  const { title, settings } = conversation.record;
  const parts = [`# ${title.replace(/\s+/g, " ")}`];
  if (settings.system) parts.push("## System", settings.system);
  for (const { role, model, content, attachments = [] } of conversation.branch) {
    parts.push(role === "user" ? "## User" : `## Assistant${model ? ` (${model})` : ""}`);
    parts.push(...attachments.map((each) => (each.image ? `(Image: ${each.name})` : quoteFile(each))), content);
  }
  const name = title.replace(/[^\p{L}\p{N}]+/gu, " ").trim() || "conversation";
  download(`${name}.md`, `${parts.filter(Boolean).join("\n\n")}\n`, "text/markdown");
}

export async function exportAll() {
  const conversations = [];
  for (const record of await database.loadAll("conversations")) {
    const messages = (await database.loadMessages(record.id)).toSorted((a, b) => a.created - b.created);
    conversations.push({ ...record, messages: await Promise.all(messages.map(withDataUrls)) });
  }
  download("warmlm conversations.json", JSON.stringify({ conversations }, null, 2), "application/json");
}

async function withDataUrls(message) {
  if (!message.attachments) return message;
  const encode = async (each) => (each.image ? { ...each, image: await dataUrl(each.image) } : each);
  return { ...message, attachments: await Promise.all(message.attachments.map(encode)) };
}

function download(name, text, type) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
