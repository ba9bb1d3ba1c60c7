// The newest batches of this key's tenant, with their progress and their results.
const BATCH_POLL_MS = 2000;
const CANCELLABLE = ["validating", "in_progress"];

function action(label, work) {
  const button = element("button", "", label);
  button.onclick = () =>
    work().catch((failure) => {
      $("failure").textContent = explain(failure, []);
      $("failure").hidden = false;
    });
  return button;
}

// A plain link could not carry the API key.
async function download(file, name) {
  const url = URL.createObjectURL(await (await call(`v1/files/${file}/content`)).blob());
  Object.assign(element("a", ""), { href: url, download: name }).click();
  URL.revokeObjectURL(url);
}

function batchCard({ id, status, endpoint, errors, metadata, request_counts: lines, ...files }) {
  const done = lines.completed + lines.failed;
  const bar = Object.assign(element("progress", ""), { max: lines.total || 1, value: done });
  const [fault] = errors?.data ?? [];
  const cancel = () => call(`v1/batches/${id}/cancel`, { method: "POST" }).then(showBatches);
  const result = (label, file) =>
    Boolean(file) && action(label, () => download(file, `${id}_${label.toLowerCase()}.jsonl`));
  const card = element(
    "div",
    "batch",
    element("b", "", metadata?.description ?? id),
    facts(element("span", `status ${status}`, status.replace("_", " ")), element("span", "", endpoint)),
    bar,
    facts(
      fact("answered", `${count(lines.completed)} of ${count(lines.total)}`),
      lines.failed > 0 && fact("failed", count(lines.failed)),
    ),
    Boolean(fault) && element("span", "", fault.line ? `Line ${fault.line}: ` : "", fault.message),
    facts(
      result("Output", files.output_file_id),
      result("Errors", files.error_file_id),
      CANCELLABLE.includes(status) && action("Cancel", cancel),
    ),
  );
  card.title = id;
  return card;
}

async function showBatches() {
  const signal = AbortSignal.timeout(POLL_TIMEOUT_MS);
  const { data } = await (await call("v1/batches", { signal })).json();
  const panel = element("div", "", ...data.map(batchCard));
  if (panel.innerHTML !== $("batches").innerHTML) $("batches").replaceChildren(...panel.children);
}

// The header already says when the server cannot be reached.
poll(() => showBatches().catch(() => {}), BATCH_POLL_MS);
