// Converts an attached document, and shows each page beside its result.
const READ_BY = { text: "the text layer", model: "the model", fallback: "the text layer, as a fallback" };

function button(label, onclick, className = "") {
  return Object.assign(element("button", className, label), { type: "button", onclick });
}

function menu(label, ...choices) {
  const select = element("select", "", ...choices.map((choice) => new Option(choice)));
  select.ariaLabel = label;
  return select;
}

const figureUrl = (name, figures) =>
  `data:image/${name.split(".").pop().replace("jpg", "jpeg")};base64,${figures[name]}`;

function blockNode({ kind, text, level = 0, marker, rows, image }, figures) {
  if (kind === "heading") return element(`h${Math.min(level + 1, 6)}`, "", text);
  if (kind === "code" || kind === "formula") return element("pre", "", text);
  if (kind === "table") {
    const cells = (row, at) => row.map((cell) => element(at ? "td" : "th", "", cell));
    return element("table", "", ...rows.map((row, at) => element("tr", "", ...cells(row, at))));
  }
  if (image) return Object.assign(element("img", ""), { src: figureUrl(image, figures), alt: text });
  const node = element("div", kind === "markdown" ? "" : kind);
  if (kind === "markdown") markdown(node)(text);
  else if (kind === "list_item") node.append(`${(marker ?? "-").replace(/^-/, "•")} ${text}`);
  else node.append(text || "A figure");
  if (kind === "list_item") node.style.marginLeft = `${level * 1.5}em`;
  return node;
}

// Pointing at a text marks its boxes on the pages, and pointing at a box marks its text.
function linked(node, places, sheets) {
  const boxes = places.flatMap(({ page, box }) => {
    if (!box || !sheets.has(page)) return [];
    const [left, top, right, bottom] = box.map((side) => side * 100);
    const mark = element("div", "box");
    mark.style.inset = `${top}% ${100 - right}% ${100 - bottom}% ${left}%`;
    sheets.get(page).append(mark);
    return [mark];
  });
  for (const each of [node, ...boxes]) {
    each.onpointerenter = each.onpointerleave = ({ type }) =>
      [node, ...boxes].forEach((other) => other.classList.toggle("marked", type === "pointerenter"));
  }
  return node;
}

function resultNodes(view, { pages: [{ page }], blocks, figures, markdown }, pieces, sheets) {
  if (view === "Markdown") return [element("pre", "", markdown)];
  if (view === "Chunks") {
    return pieces.filter(({ pages }) => pages[0] === page).map(({ text, headings, places }) => {
      const node = element("div", "chunk", element("b", "", headings.join(" › ")), element("pre", "", text));
      return linked(node, places, sheets);
    });
  }
  return blocks.map((block) => {
    const node = view === "JSON" ? element("pre", "", JSON.stringify(block)) : blockNode(block, figures);
    node.title = `${block.kind.replace("_", " ")}, read from ${READ_BY[block.read_by]}`;
    return linked(node, [block], sheets);
  });
}

// A browser saves one file, so the figures go inside it.
function saved(view, documents, pieces) {
  if (view === "Chunks") return ["jsonl", pieces.map((each) => `${JSON.stringify(each)}\n`).join("")];
  const figures = Object.assign({}, ...documents.map((each) => each.figures));
  const whole = (text) =>
    text.replace(/figures\/page-[\w-]+\.\w+/g, (name) => (name in figures ? figureUrl(name, figures) : name));
  if (view !== "JSON") return ["md", whole(documents.map((each) => each.markdown).join(""))];
  const pages = documents.map(({ pages: [{ image, ...page }] }) => page);
  return ["json", whole(JSON.stringify({ pages, blocks: documents.flatMap((each) => each.blocks) }))];
}

async function convert(file) {
  const { data: cards } = await (await call("v1/models")).json();
  const [view, ocr] = [menu("View", "Result", "Markdown", "JSON", "Chunks"), menu("OCR", "auto", "always", "never")];
  if (!cards.some((card) => card.page_format || card.loaded === false)) ocr.value = "never";
  const [status, rows] = [element("span", "status"), element("div", "rows")];
  status.role = "status";
  let documents, pieces, sheets, controller;

  function addRow(converted) {
    const [{ page, error, fallback, image }] = converted.pages;
    const picture = image && Object.assign(element("img", ""), { src: image, alt: `Page ${page}` });
    if (picture) sheets.set(page, element("div", "sheet", picture));
    const note = error ?? fallback;
    const result = element("div", "result markdown", element("div", "stopped", `Page ${page}`));
    if (note) result.append(element("div", "note", error ? `This page failed. ${note}` : note));
    rows.append(element("div", "row", sheets.get(page) ?? false, result));
    return () => result.append(...resultNodes(view.value, converted, pieces, sheets));
  }

  function showRows() {
    sheets = new Map();
    rows.replaceChildren();
    for (const fill of documents.map(addRow)) fill(); // a chunk may end on a later page
  }

  async function run() {
    controller?.abort();
    const { signal } = (controller = new AbortController());
    [documents, pieces, status.textContent, save.disabled] = [[], [], "Reading…", true];
    showRows();
    const body = new FormData();
    const fields = { file, ocr: ocr.value, format: "chunks", stream: true, page_images: true };
    if (cards.find((card) => card.id === $("model").value)?.page_format) fields.model = $("model").value;
    for (const [name, value] of Object.entries(fields)) body.append(name, value);
    try {
      for await (const event of chunks(await call("v1/convert", { method: "POST", body, signal }))) {
        signal.throwIfAborted();
        if (event.chunks) pieces = event.chunks;
        else documents.push(event), addRow(event)();
        status.textContent = `${documents.length} ${documents.length === 1 ? "page" : "pages"}${event.chunks ? "" : "…"}`;
      }
      save.disabled = false;
      if (view.value === "Chunks") showRows();
    } catch (failure) {
      if (!signal.aborted) status.textContent = explain(failure, []);
    }
  }

  const save = button("Save", () => {
    const [ending, text] = saved(view.value, documents, pieces);
    const [href, download] = [URL.createObjectURL(new Blob([text])), `${file.name.replace(/\.\w+$/, "")}.${ending}`];
    Object.assign(element("a", ""), { href, download }).click();
    URL.revokeObjectURL(href);
  });
  const close = button("Close", () => dialog.close());
  const bar = element("div", "bar", element("b", "", file.name), status, element("label", "", "OCR ", ocr), view, save, close);
  const dialog = element("dialog", "conversion", bar, rows);
  dialog.ariaLabel = `Conversion of ${file.name}`;
  dialog.onclose = () => {
    controller.abort();
    dialog.remove();
  };
  view.onchange = showRows;
  ocr.onchange = run;
  document.body.append(dialog);
  dialog.showModal();
  run();
}

// A phone has no room for it beside the other buttons, and folds it away with the settings.
$("settings").prepend(
  button("Convert", async () => {
    const file = attachments.findLast((each) => kindOf(each.file) === "image")?.file;
    try {
      if (!file) throw new Refusal("Add a PDF, an Office file or a scan first.");
      forgetFailure();
      await convert(file);
    } catch (failure) {
      $("failure").textContent = explain(failure, []);
      $("failure").hidden = false;
    }
  }),
);
