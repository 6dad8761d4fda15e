
// Renders the diffs and handles the controls. All text is inserted as text nodes.

const CONTEXT_LINES = 3;
const CHUNK_ROWS = 100;
const INITIAL_ROW_COUNT = 1000; // per file; a button renders the remainder
const MAX_OPEN_ROW_COUNT = 2500; // files start collapsed once this many rows are open
const MAX_LINE_LENGTH = 5000;
// Control characters, and those that are invisible or reverse the direction of text.
const INVISIBLE_CHARACTER = /([\0-\x08\x0a-\x1f\x7f-\x9f\xad\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff\u{e0000}-\u{e007f}])/u;
const MODE_LABELS = { 100644: "plain", 100755: "executable", 120000: "symbolic link", 160000: "submodule" };

const root = document.documentElement;
const getElement = (id) => document.getElementById(id);
const formatCount = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

function createElement(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/** Return a span of `text` in which invisible characters appear as code points. */
function renderText(className, text) {
  const span = createElement("span", className);
  text.split(INVISIBLE_CHARACTER).forEach((fragment, index) => {
    if (index % 2 === 0) return span.append(fragment);
    const code = fragment.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
    span.append(createElement("span", "unseen", `U+${code}`));
  });
  return span;
}

function renderLineCounts({ added, deleted }) {
  const plus = createElement("span", "plus", `+${added.toLocaleString("en")}`);
  return createElement("span", "", plus, " ", createElement("span", "minus", `-${deleted.toLocaleString("en")}`));
}

/** Render `line`. `change` is "added", "deleted" or "", and `range` is the part to emphasize. */
function renderCodeCell(line, change, range) {
  const cell = createElement({ added: "ins", deleted: "del" }[change] ?? "div", `code ${change}`);
  const length = line.text.replace(/\r?\n$/, "").length;
  const end = Math.min(length, MAX_LINE_LENGTH);
  const [from, to] = range ?? [end, end];
  const segments = [[0, from, ""], [from, to, " changed"], [to, end, ""]];
  let offset = 0;
  for (const token of line.tokens) {
    const tokenEnd = Math.min(offset + token.length - 1, end);
    for (const [start, stop, emphasis] of segments) {
      const text = line.text.slice(Math.max(start, offset), Math.min(stop, tokenEnd));
      if (text) cell.append(renderText((token[0] + emphasis).trim(), text));
    }
    offset = tokenEnd;
  }
  const appendNote = (text) => cell.append(createElement("span", "aside", text));
  if (length > end) appendNote(`and ${formatCount(length - end, "more character")}`);
  if (change && line.text.endsWith("\r\n")) appendNote("CRLF");
  if (change && !line.text.endsWith("\n")) appendNote("no newline at the end");
  return cell;
}

/** One file's diff. A row is {old, new, isCommon, only}, where `old` and `new` are line indexes. */
class FileView {
  constructor(file, isSplit) {
    this.file = file;
    this.isSplit = isSplit && Boolean(file.before && file.after);
    this.element = createElement("details", `card file${this.isSplit ? " split" : ""}`, this.renderSummary());
    this.element.addEventListener("toggle", () => this.renderBody());
  }

  renderSummary() {
    const { before, after, path, note } = this.file;
    const isRenamed = before && after && before.path !== after.path;
    const summary = createElement("summary", "", renderText("key", isRenamed ? `${before.path} → ${path}` : path));
    if (!note) summary.append(renderLineCounts(this.file));
    const labels = [];
    if (!before) labels.push("new");
    if (!after) labels.push("deleted");
    if (after && after.mode !== (before?.mode ?? "100644")) labels.push(MODE_LABELS[after.mode] ?? after.mode);
    if (labels.length) summary.append(createElement("span", "faint", labels.join(", ")));
    return summary;
  }

  open() {
    this.element.open = true;
    this.renderBody();
  }

  renderBody() {
    if (this.isRendered) return;
    this.isRendered = true;
    const items = this.getItems();
    if (!items.length) {
      this.element.append(createElement("p", "faint", this.file.note ?? "no lines differ"));
      return;
    }
    this.element.append(this.renderItems(items.slice(0, INITIAL_ROW_COUNT)));
    if (items.length > INITIAL_ROW_COUNT) {
      const remainingItems = items.slice(INITIAL_ROW_COUNT);
      this.element.append(this.createExpandButton(`Show the other ${formatCount(remainingItems.length, "row")}`, remainingItems));
    }
  }

  /** Return the rows, with each long run of common rows collapsed into a nested array. */
  getItems() {
    const { blocks } = this.file;
    return blocks.flatMap((block, index) => {
      const rows = this.getRows(block);
      const head = index === 0 ? 0 : CONTEXT_LINES;
      const tail = rows.length - (index === blocks.length - 1 ? 0 : CONTEXT_LINES);
      if (!block.isCommon || tail - head < 3) return rows;
      return [...rows.slice(0, head), rows.slice(head, tail), ...rows.slice(tail)];
    });
  }

  getRows({ oldStart, oldEnd, newStart, newEnd, isCommon }) {
    const length = Math.max(oldEnd - oldStart, newEnd - newStart);
    const pairs = Array.from({ length }, (_, step) => ({
      old: oldStart + step < oldEnd ? oldStart + step : null,
      new: newStart + step < newEnd ? newStart + step : null,
      isCommon,
    }));
    if (isCommon || this.isSplit) return pairs;
    const deleted = pairs.filter((pair) => pair.old !== null).map((pair) => ({ ...pair, only: "old" }));
    const added = pairs.filter((pair) => pair.new !== null).map((pair) => ({ ...pair, only: "new" }));
    return deleted.concat(added);
  }

  renderItems(items) {
    const fragment = document.createDocumentFragment();
    let chunk = null;
    let rowCount = 0;
    for (const item of items) {
      if (Array.isArray(item)) {
        fragment.append(this.createExpandButton(`Show ${formatCount(item.length, "unchanged line")}`, item));
        chunk = null;
        continue;
      }
      if (!chunk) {
        chunk = fragment.appendChild(createElement("div", "chunk"));
        rowCount = 0;
      }
      chunk.append(...this.renderCells(item));
      if (++rowCount === CHUNK_ROWS) {
        chunk.classList.add("long");
        chunk = null;
      }
    }
    return fragment;
  }

  /** Return a button that replaces itself with the rows in `items`, and focuses them. */
  createExpandButton(label, items) {
    const button = createElement("button", "more", label);
    button.addEventListener("click", () => {
      const rows = createElement("div", "", this.renderItems(items));
      rows.tabIndex = -1;
      button.replaceWith(rows);
      rows.focus({ preventScroll: true });
    });
    return button;
  }

  renderCells(row) {
    const oldLine = this.file.oldLines[row.old];
    const newLine = this.file.newLines[row.new];
    const isReplaced = !row.isCommon && oldLine && newLine;
    const [oldRange, newRange] = isReplaced ? findChangedRanges(oldLine.text, newLine.text) : [];
    const renderNumber = (index, change) => createElement("div", `number ${change}`, index === null ? "" : index + 1);
    const renderSide = (line, index, change, range) => {
      if (!line) return [renderNumber(null, "absent"), createElement("div", "absent")];
      return [renderNumber(index, change), renderCodeCell(line, change, range)];
    };
    if (this.isSplit) {
      const left = renderSide(oldLine, row.old, row.isCommon ? "" : "deleted", oldRange);
      return [...left, ...renderSide(newLine, row.new, row.isCommon ? "" : "added", newRange)];
    }
    if (row.isCommon) return [renderNumber(row.old, ""), ...renderSide(newLine, row.new, "")];
    if (row.only === "new") return [renderNumber(null, "added"), ...renderSide(newLine, row.new, "added", newRange)];
    return [renderNumber(row.old, "deleted"), renderNumber(null, "deleted"), renderCodeCell(oldLine, "deleted", oldRange)];
  }
}

/** The section that selects and compares two sides. */
class ChangesView {
  constructor(diffData) {
    this.diffData = diffData;
    this.old = getElement("old");
    this.new = getElement("new");
    this.isSplit = false;
    this.old.addEventListener("change", () => this.render());
    this.new.addEventListener("change", () => this.render());
    getElement("swap").addEventListener("click", () => this.showSides(this.new.value, this.old.value));
    getElement("layout").addEventListener("click", () => this.switchLayout());
    getElement("fold").addEventListener("click", () => this.views.forEach((view) => (view.element.open = false)));
    for (const link of document.querySelectorAll("[data-side]")) {
      link.addEventListener("click", () => this.showSides(diffData.baseline.name, link.dataset.side));
    }
    this.showSides(diffData.baseline.name, this.new.options[1].value);
  }

  showSides(oldName, newName) {
    this.old.value = oldName;
    this.new.value = newName;
    this.render();
  }

  render() {
    const names = [this.old.value, this.new.value];
    const files = this.diffData.compareSides(...names);
    const notes = names.map((name) => this.diffData.sides.get(name).note).filter(Boolean);
    if (!files.length) notes.push("These two have the same files.");
    const list = createElement("div", "", ...notes.map((note) => createElement("p", "caption", note)));
    const total = { added: 0, deleted: 0 };
    let openRows = 0;
    this.views = files.map((file) => new FileView(file, this.isSplit));
    for (const view of this.views) {
      if (openRows < MAX_OPEN_ROW_COUNT) view.open();
      openRows += 4 * CONTEXT_LINES + Math.min(view.file.added + view.file.deleted, INITIAL_ROW_COUNT);
      total.added += view.file.added;
      total.deleted += view.file.deleted;
      list.append(view.element);
    }
    getElement("files").replaceChildren(list);
    getElement("total").replaceChildren(`${formatCount(files.length, "file")}, `, renderLineCounts(total));
  }

  switchLayout() {
    this.isSplit = !this.isSplit;
    getElement("layout").setAttribute("aria-pressed", this.isSplit);
    this.render();
  }

  stepCandidate(step) {
    const next = this.new.options[this.new.selectedIndex + step];
    if (next) this.showSides(this.old.value, next.value);
    getElement("changes").scrollIntoView();
  }

  stepFile(step) {
    const current = this.views.findIndex((view) => view.element.contains(document.activeElement));
    const view = this.views[current < 0 ? 0 : current + step];
    view?.element.scrollIntoView();
    view?.element.querySelector("summary").focus({ preventScroll: true });
  }
}

function switchTheme() {
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme ?? preferred) === "dark" ? "light" : "dark";
}

/** Copy the next command. Also select it, since a browser may deny a local page the clipboard. */
async function copyCommand() {
  getSelection().selectAllChildren(getElement("next"));
  try {
    await navigator.clipboard.writeText(getElement("next").textContent);
    getElement("copy").textContent = "Copied";
  } catch {
    getElement("copy").textContent = "Selected";
  }
}

root.classList.add("has-script");
const changes = getElement("files") && new ChangesView(new DiffData(JSON.parse(getElement("diff-data").textContent)));
const shortcuts = new Map([
  ["t", switchTheme],
  ["s", () => changes?.switchLayout()],
  ["j", () => changes?.stepFile(1)],
  ["k", () => changes?.stepFile(-1)],
  ["]", () => changes?.stepCandidate(1)],
  ["[", () => changes?.stepCandidate(-1)],
]);
getElement("theme").addEventListener("click", switchTheme);
getElement("copy")?.addEventListener("click", copyCommand);
document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.target.matches("select")) return;
  shortcuts.get(event.key)?.();
});
