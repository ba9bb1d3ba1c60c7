// Addresses are relative, so the page also works under a proxy's path prefix.
const STAGES = ["fetch", "tokenize", "queue", "encode", "prefill", "transfer", "decode"];
const ROLES = ["aggregated", "encode", "prefill", "decode"];
const POLL_MS = 500;
const POLL_TIMEOUT_MS = 5000;
// Painting every token would take cores from a model on the same machine.
const PAINT_MS = 100;
const RENDER_MS = 500;
const DOCUMENT_NAME = /\.(pdf|doc[xm]?|pp[st][xm]?|xls[xmb]?|od[tsp]|rtf|epub|x?html?)$/i;

const $ = (id) => document.getElementById(id);
let messages = [];
let sentFiles = []; // by message
let shownUrls = [];
let tasks = new Map(); // by model
let attachments = [];
let running = null; // the AbortController of the answer being written

// Strings become text nodes. Only `markdown` puts anything onto the page in another way.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter((child) => child !== false));
  return node;
}

const fact = (label, value, className = "") =>
  element("span", className, `${label} `, element("b", "", value));
const facts = (...items) => element("div", "facts", ...items);
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const count = (number) => number.toLocaleString("en");
const duration = (ms) =>
  ms >= 1000 ? `${(ms / 1000).toFixed(2)} s` : `${ms.toFixed(ms < 10 ? 1 : 0)} ms`;

class Refusal extends Error {}

function setLocked(isLocked) {
  if ($("unlock").hidden !== isLocked) return;
  if (isLocked) $("health").textContent = "locked";
  $("health").classList.remove("ready");
  $("unlock").hidden = !isLocked;
  $(isLocked ? "key" : "question").focus();
  if (!isLocked) forgetFailure();
}

function forgetFailure() {
  $("failure").hidden = true;
}

async function call(path, options = {}) {
  const key = sessionStorage.getItem("key") ?? "";
  const headers = options.body instanceof FormData ? {} : { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers });
  setLocked(response.status === 401);
  $("wrong-key").hidden = !key;
  if (response.ok) return response;
  if (response.status === 401) throw new Refusal("Enter the API key first.");
  const body = await response.json().catch(() => ({}));
  const message = body.error?.message ?? `The server answered with status ${response.status}.`;
  throw Object.assign(new Refusal(message), { param: body.error?.param });
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Refusal(chunk.error.message);
      yield chunk;
      if (chunk.type === "transcript.text.done") return;
    }
  }
  throw new Refusal("The connection to the server was lost.");
}

function kindOf({ type, name }) {
  if (type.startsWith("audio/")) return "audio";
  return type.startsWith("video/") || /\.(mkv|m2?ts|ts)$/i.test(name) ? "video" : "image";
}

function preview({ file, url }) {
  const media = element(kindOf(file).replace("image", "img"), "");
  // The server reads many formats that a browser cannot show.
  const ending = /\.(\w{1,5})$/.exec(file.name)?.[1] ?? "file";
  media.onerror = () => media.replaceWith(element("div", "document", ending.toUpperCase()));
  Object.assign(media, { src: url, alt: file.name, title: file.name, controls: true });
  const name = element("div", "file-name", file.name);
  name.title = file.name;
  return element("div", "", media, name);
}

function showAttachments() {
  const previews = attachments.map((attachment) => {
    const remove = element("button", "", "×");
    Object.assign(remove, { type: "button", ariaLabel: `Remove ${attachment.file.name}` });
    remove.onclick = () => {
      attachments = attachments.filter((other) => other !== attachment);
      URL.revokeObjectURL(attachment.url);
      showAttachments();
      forgetFailure();
      $("question").focus();
    };
    const node = preview(attachment);
    node.append(remove);
    return node;
  });
  $("attachments").replaceChildren(...previews);
}

function attach(files) {
  for (const file of files) attachments.push({ file, url: URL.createObjectURL(file) });
  showAttachments();
  forgetFailure();
  $("question").focus();
}

async function mediaPart({ file }) {
  const url = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Refusal(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
  if (DOCUMENT_NAME.test(file.name)) return { type: "file", file: { file_data: url, detail: $("detail").value } };
  const type = `${kindOf(file)}_url`;
  return { type, [type]: type === "image_url" ? { url, detail: $("detail").value } : { url } };
}

function trace({ usage, nvext: { timing, worker_id: route } }, finishReason) {
  const stages = STAGES.map((name) => [name, timing[`${name}_ms`]]).filter(([, ms]) => ms >= 0.05);
  const bars = stages.map(([name, ms]) => {
    const bar = element("div", name);
    bar.style.flex = `${ms * 1000} 1 0`;
    bar.title = `${name}: ${duration(ms)}`;
    return bar;
  });
  const legend = facts(...stages.map(([name, ms]) => fact(name, duration(ms), name)));
  legend.classList.add("stages");
  const hops = [route.encode_worker_ids.join(" + "), route.prefill_worker_id, route.decode_worker_id];
  const written = usage.completion_tokens;
  const speed = ((written - 1) * 1000) / timing.decode_ms;
  const summary = facts(
    fact("route", [...new Set(hops.filter(Boolean))].join(" → "), "route"),
    fact("first token", duration(timing.ttft_ms)),
    fact("answer", `${count(written)} tokens`),
    timing.decode_ms > 0 && fact("speed", `${count(Math.round(speed))} tokens/s`),
    fact("cached", `${count(timing.cached_tokens)} of ${count(usage.prompt_tokens)} tokens`, "cached"),
    timing.cached_tiles > 0 && fact("cached tiles", count(timing.cached_tiles)),
    ...Object.entries({ disk: "from disk", peer: "from another worker", host: "from host memory" }).map(
      ([tier, name]) => {
        const [tokens, tiles] = [timing[`cached_tokens_${tier}`] ?? 0, timing[`cached_tiles_${tier}`] ?? 0];
        return tokens + tiles > 0 && fact(name, `${count(tokens)} tokens, ${count(tiles)} tiles`);
      },
    ),
    timing.drafted_tokens > 0 &&
      fact("drafts", `${count(timing.accepted_tokens)} of ${count(timing.drafted_tokens)} right`),
    timing.migrations > 0 && fact("moves", count(timing.migrations)),
    finishReason === "length" && fact("ended by", "the token limit"),
  );
  return element("div", "trace", element("div", "timeline", ...bars), legend, summary);
}

// Keeps the end in view, unless the reader has scrolled away from it.
function following(change) {
  const view = $("scroller");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

// Gives a function that shows a growing text. What the server has yet to render follows as it is.
function markdown(node) {
  const rest = element("span", "rest");
  node.classList.add("markdown");
  let [wanted, shown, busy] = ["", "", false];
  async function render() {
    for (busy = true; shown !== wanted; await pause(RENDER_MS)) {
      const text = wanted;
      const body = JSON.stringify({ text });
      const signal = AbortSignal.timeout(POLL_TIMEOUT_MS);
      const { html } = await (await call("markdown", { method: "POST", body, signal })).json();
      following(() => {
        node.innerHTML = html;
        for (const link of node.querySelectorAll("a")) link.target = "_blank";
        shown = text;
        show(wanted);
      });
    }
    busy = false;
  }
  function show(text) {
    wanted = text;
    let last = node;
    rest.remove();
    while (last.lastElementChild?.matches("p, ul, ol, li, blockquote, pre, pre > code")) {
      last = last.lastElementChild;
    }
    rest.textContent = text.slice(shown.length);
    last.append(rest);
    // After a failure it stays busy, and the rest stays plain.
    if (!busy) render().catch(() => {});
  }
  return show;
}

async function transcribe(files, prompt, reply, answer, signal) {
  if (!files.length) throw new Refusal("This model only transcribes. Add a recording.");
  for (const file of files) {
    const body = new FormData();
    const fields = { file, prompt, model: $("model").value, stream: true };
    for (const [name, value] of Object.entries(fields)) body.append(name, value);
    try {
      const response = await call("v1/audio/transcriptions", { method: "POST", body, signal });
      if (reply.content) reply.content += "\n\n";
      for await (const { delta = "" } of chunks(response)) {
        reply.content += delta;
        following(() => (answer.children[1].textContent = reply.content));
      }
    } catch (failure) {
      throw failure instanceof Refusal ? new Refusal(`${file.name}: ${failure.message}`) : failure;
    }
  }
  if (!reply.content.trim()) answer.append(element("div", "stopped", "No speech was heard."));
}

// `note` is told what else there is to keep of the answer, whenever that has grown.
async function write(history, reply, answer, signal, note) {
  const [thought, text] = answer.children;
  const show = markdown(text);
  const body = JSON.stringify({
    messages: history,
    model: $("model").value,
    temperature: $("temperature").valueAsNumber,
    max_tokens: $("max-tokens").valueAsNumber || null,
    stream: true,
    stream_options: { include_usage: true },
    nvext: { extra_fields: ["worker_id", "timing"] },
  });
  let reasoning = "";
  let finishReason, painting;
  const paint = () =>
    following(() => {
      painting = null;
      thought.textContent = reasoning;
      show(reply.content.trimStart());
      note({ reasoning });
    });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  for await (const chunk of chunks(response)) {
    const [choice] = chunk.choices;
    reasoning += choice?.delta.reasoning ?? "";
    reply.content += choice?.delta.content ?? "";
    finishReason ??= choice?.finish_reason;
    painting ??= setTimeout(paint, PAINT_MS);
    if (!chunk.usage) continue;
    note({ reasoning, figures: [chunk, finishReason], ending: null });
    following(() => answer.append(trace(chunk, finishReason)));
  }
}

function setRunning(controller) {
  running = controller;
  if (document.activeElement === $("stop")) $("question").focus();
  $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
}

// A message's files come first among its parts.
function explain(failure, filesByMessage) {
  if (failure instanceof TypeError) return "The connection to the server was lost.";
  if (!(failure instanceof Refusal)) return `The request failed: ${failure.message}`;
  const [, message, part] = /^messages\[(\d+)\]\.content\[(\d+)\]/.exec(failure.param) ?? [];
  const file = filesByMessage[message]?.[part];
  // Advice that names a field or a route is meant for programs.
  const [cause, ...advice] = failure.message.split(/(?<=\.) (?=[A-Z])/);
  const told = [cause, ...advice.filter((sentence) => !/[a-z]_[a-z]|\/v1\//.test(sentence))].join(" ");
  return file ? `${file.name}: ${told}` : told;
}

function showTurn(typed, media) {
  const question = element("div", "question", element("div", "media", ...media.map(preview)));
  if (typed) question.append(element("div", "text", typed));
  const answer = element("div", "answer", element("div", "thought"), element("div", "text"));
  $("chat").append(question, answer);
  return [question, answer];
}

function remember(asked, reply, media) {
  // The template writes its own space after the role. A second would miss the prefix cache.
  messages.push(asked, { ...reply, content: reply.content.trimStart() });
  sentFiles.push(media.map(({ file }) => file), []);
  shownUrls.push(...media.map(({ url }) => url));
}

function clearChat() {
  running?.abort();
  for (const url of shownUrls.splice(0)) URL.revokeObjectURL(url);
  messages = [];
  sentFiles = [];
  $("chat").replaceChildren();
  forgetFailure();
  $("question").focus();
}

async function send() {
  const typed = $("question").value;
  const media = attachments;
  if (running || !(typed.trim() || media.length)) return;
  setRunning(new AbortController());
  const { signal } = running;
  const [question, answer] = showTurn(typed, media);
  answer.ariaBusy = "true";
  $("question").value = "";
  forgetFailure();
  attachments = [];
  showAttachments();
  $("scroller").scrollTop = $("scroller").scrollHeight;

  const asked = { role: "user", content: [] };
  const files = media.map(({ file }) => file);
  const reply = { role: "assistant", content: "" };
  const transcribes = tasks.get($("model").value) === "transcribe";
  const written = { reply, ending: "Stopped" };
  let failure = null;
  let turn = null;
  const note = (more) => turn?.keepAnswer(Object.assign(written, more));
  try {
    // A chat model can then be asked about the transcript.
    asked.content = transcribes ? "Transcribe the recording." : await Promise.all(media.map(mediaPart));
    if (typed && !transcribes) asked.content.push({ type: "text", text: typed });
    signal.throwIfAborted();
    turn = keepQuestion({ asked, typed, files });
    if (transcribes) await transcribe(files, typed, reply, answer, signal);
    else await write([...messages, asked], reply, answer, signal, note);
  } catch (error) {
    failure = error;
  }
  answer.ariaBusy = "false";
  setRunning(null);
  // A new chat has begun.
  if (!answer.isConnected) return media.forEach(({ url }) => URL.revokeObjectURL(url));
  if (!failure || reply.content) {
    remember(asked, reply, media);
    const ending = failure && (signal.aborted ? "Stopped" : `Cut off. ${explain(failure, [])}`);
    note({ ending });
    if (ending) following(() => answer.append(element("div", "stopped", ending)));
    return;
  }
  // The turn goes back to the composer, so that a bad file does not spoil every later turn.
  turn?.forget();
  turn = null;
  question.remove();
  answer.remove();
  $("question").value = [typed, $("question").value].filter(Boolean).join("\n");
  attachments = [...media, ...attachments];
  showAttachments();
  $("failure").textContent = explain(failure, [...sentFiles, files]);
  $("failure").hidden = signal.aborted;
}

function workerCard(worker, _, workers) {
  const hasCompany = workers.some((other) => other.model !== worker.model);
  const hasKv = worker.kv_blocks_total > 0;
  const [label, used, total] = hasKv
    ? ["KV blocks", worker.kv_blocks_used, worker.kv_blocks_total]
    : ["embedding pages", worker.embedding_pages_used, worker.embedding_pages_total];
  const fill = element("div", "");
  fill.style.width = used ? `max(3px, ${(100 * used) / total}%)` : "0";
  const state = element("span", `state ${worker.state}`, worker.state);
  const card = element(
    "div",
    `worker ${worker.role}`,
    element("div", "name", element("b", "", worker.id), state),
    hasCompany && fact("model", worker.model),
    facts(fact("running", count(worker.running)), fact("waiting", count(worker.waiting))),
    fact(label, `${count(used)} of ${count(total)}`),
    element("div", "gauge", fill),
    facts(
      worker.tiles_encoded > 0 && fact("tiles", count(worker.tiles_encoded)),
      worker.prompt_tokens_computed > 0 && fact("prefilled", count(worker.prompt_tokens_computed)),
      worker.generated_tokens > 0 && fact("generated", count(worker.generated_tokens)),
    ),
  );
  card.title = `${worker.role} worker on ${worker.node}, process ${worker.pid}`;
  return card;
}

function showModels(cards) {
  tasks = new Map(cards.map((card) => [card.id, card.task]));
  const usable = ["generate", "transcribe"].flatMap((task) => cards.filter((card) => card.task === task));
  const names = (usable.length ? usable : cards).map((card) => card.id);
  const menu = $("model");
  if (names.join("\n") === [...menu.options].map((option) => option.value).join("\n")) return;
  const chosen = menu.value;
  menu.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  menu.hidden = false;
}

async function refresh() {
  const signal = AbortSignal.timeout(POLL_TIMEOUT_MS);
  let health;
  try {
    const { workers } = await (await call("workers", { signal })).json();
    workers.sort((a, b) => ROLES.indexOf(a.role) - ROLES.indexOf(b.role));
    const panel = element("div", "", ...workers.map(workerCard));
    if (panel.innerHTML !== $("workers").innerHTML) $("workers").replaceChildren(...panel.children);
    health = (await fetch("health", { signal })).ok ? "ready" : "not ready";
    if (health === "ready") showModels((await (await call("v1/models", { signal })).json()).data);
  } catch (error) {
    $("workers").replaceChildren();
    health = error instanceof Refusal && !$("unlock").hidden ? "locked" : "unreachable";
  }
  if ($("health").textContent === health) return;
  if (health === "ready" && $("health").textContent) forgetFailure();
  $("health").textContent = health;
  $("health").classList.toggle("ready", health === "ready");
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
  $("question").focus();
};
$("composer").oninput = $("model").onchange = forgetFailure;
// A browser cannot point at a wrong value that is folded away.
$("composer").addEventListener("invalid", () => ($("fold-settings").ariaExpanded = "true"), true);
for (const fold of document.querySelectorAll(".fold")) {
  fold.onclick = () => (fold.ariaExpanded = String(fold.ariaExpanded === "false"));
}
$("question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
// The two buttons take each other's place, so the second click of a double one lands on the other.
$("send").onclick = (event) => {
  if (event.detail > 1) event.preventDefault();
  $("question").focus();
};
$("stop").onclick = (event) => {
  if (event.detail <= 1) running?.abort();
  $("question").focus();
};
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  refresh();
};
$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attach($("files").files);
  $("files").value = "";
};
document.onpaste = ({ clipboardData }) => {
  // Office programs put a picture of copied text beside the text.
  if (clipboardData.files.length && !clipboardData.types.includes("text/rtf")) attach(clipboardData.files);
};
document.ondragover = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = (event) => {
  document.body.classList.remove("dragging");
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
};

async function poll(look, ms) {
  for (;;) {
    // Each try with a missing or wrong key would be logged.
    if (!document.hidden && $("unlock").hidden) await look();
    await pause(ms);
  }
}

poll(refresh, POLL_MS);
