// The grid and the table. The table's own rows are the list of cells, so that nothing is stored twice.

const AXES = SHARED.axes;
const FIRST_AXIS = 2; // after the number and the verdict
const cellTable = byId("cells");
const CELLS = [...cellTable.tBodies].map((body, index) => {
  const texts = [...body.rows[0].cells].map((td) => td.textContent);
  const values = texts.slice(FIRST_AXIS, FIRST_AXIS + AXES.length);
  const settings = AXES.map((key, at) => `${key}=${values[at]}`);
  const { verdict, fails, differs } = body.dataset;
  const flags = { fails: fails !== undefined, differs: differs !== undefined };
  return { number: index + 1, body, texts, values, settings, name: settings.join(", "), verdict, ...flags };
});
const view = { order: CELLS, tile: null, limit: SHARED.rows_at_first };

const collator = new Intl.Collator("en", { numeric: true });
const numeric = (text) => (text === "NaN" ? Number.MAX_VALUE : text.trim() === "" ? NaN : Number(text));

// Numbers by size, then words.
function natural(one, other) {
  const [a, b] = [numeric(one), numeric(other)];
  return isNaN(a) || isNaN(b) ? isNaN(a) - isNaN(b) || collator.compare(one, other) : a - b;
}

// `input=128` names a whole value, and so leaves out 1280. Any other word may stand anywhere in the row.
function matches(cell, word) {
  if (AXES.some((key) => word.startsWith(`${key}=`))) {
    return cell.settings.some((setting) => `${setting.toLowerCase()} `.startsWith(`${word} `));
  }
  cell.words ??= [...cell.texts, cell.body.rows[1].textContent].join(" ").toLowerCase();
  return cell.words.includes(word);
}

function filter() {
  const words = byId("find").value.toLowerCase().split(/\s+/).filter(Boolean);
  const verdict = byId("verdict").value;
  let found = 0;
  for (const cell of view.order) {
    const wanted = (!verdict || cell.verdict === verdict) && (!view.tile || view.tile.has(cell)) && words.every((word) => matches(cell, word));
    cell.body.hidden = !wanted || ++found > view.limit;
  }
  byId("shown").textContent = `Showing ${Math.min(found, view.limit)} of ${CELLS.length}. Choose a cell to see its evidence.`;
  byId("more").hidden = found <= view.limit;
  byId("tile-filter").hidden = !view.tile;
}

function sortBy(header) {
  const column = header.cellIndex;
  const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of header.parentNode.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const key = (cell) => (column === 1 ? String(SHARED.verdicts.indexOf(cell.verdict)) : cell.texts[column]);
  const blank = (cell) => key(cell) === "-" || key(cell) === "none";
  view.order = [...CELLS].sort((a, b) => blank(a) - blank(b) || sign * natural(key(a), key(b)));
  for (const cell of view.order) cellTable.append(cell.body);
  filter();
}

function tile(cells, name, caption) {
  if (!cells) return null;
  const verdict = SHARED.verdicts.find((one) => cells.some((cell) => cell.verdict === one));
  const fails = cells.some((cell) => cell.fails);
  const share = `${cells.filter((cell) => cell.verdict === verdict).length} of ${cells.length} cells`;
  const remark = [cells.length > 1 && share, fails && verdict !== "drift" ? "fails the gate" : cells.length === 1 && cells[0].differs && "tokens differ"];
  const click = () => {
    if (cells.length === 1) return location.assign(`#cell-${cells[0].number}`);
    view.tile = new Set(cells);
    byId("tile-filter").textContent = `${name} ✕`;
    filter();
    byId("results").scrollIntoView();
  };
  return el("button", { class: `tile ${verdict}${fails ? " fails" : ""}`, title: name, click },
    caption && el("small", {}, caption), `${SHARED.signs[verdict]} ${verdict}`, el("small", {}, remark.filter(Boolean).join(", ")));
}

const valuesOf = (axis) => [...new Set(CELLS.map((cell) => cell.values[axis]))].sort(natural);

function drawGrid() {
  const [down, across] = [Number(byId("down").value), Number(byId("across").value)];
  const single = across < 0 || across === down;
  const groups = new Map();
  for (const cell of CELLS) {
    const place = JSON.stringify([cell.values[down], single ? null : cell.values[across]]);
    if (!groups.has(place)) groups.set(place, []);
    groups.get(place).push(cell);
  }
  const at = (row, column) => groups.get(JSON.stringify([row, column]));
  if (single) {
    return replace(byId("grid"), el("div", { class: "flow" }, valuesOf(down).map((row) => tile(at(row, null), `${AXES[down]}=${row}`, row))));
  }
  const columns = valuesOf(across);
  const head = el("tr", {}, el("th", {}, AXES[down]), columns.map((column) => el("th", { scope: "col" }, `${AXES[across]}=${column}`)));
  const rows = valuesOf(down).map((row) =>
    el("tr", {}, el("th", { scope: "row" }, row),
      columns.map((column) => el("td", {}, tile(at(row, column), `${AXES[down]}=${row}, ${AXES[across]}=${column}`)))));
  replace(byId("grid"), el("table", {}, el("thead", {}, head), el("tbody", {}, rows)));
}

// It starts on the axis with the most values, crossed with the next one that fills a fair part of the grid.
function startGrid() {
  const sizes = AXES.map((_, axis) => valuesOf(axis).length);
  const [down, ...others] = AXES.map((_, axis) => axis).sort((a, b) => sizes[b] - sizes[a]);
  const places = (axis) => new Set(CELLS.map((cell) => JSON.stringify([cell.values[down], cell.values[axis]]))).size;
  const across = others.find((axis) => places(axis) > sizes[down] && 3 * places(axis) > sizes[down] * sizes[axis]) ?? -1;
  const options = (chosen) => AXES.map((key, axis) => el("option", { value: axis, selected: axis === chosen }, key));
  filled(byId("down"), { change: drawGrid }, options(down));
  filled(byId("across"), { change: drawGrid }, [el("option", { value: -1 }, "nothing"), options(across)]);
  byId("matrix").hidden = false;
  drawGrid();
}

function followAddress() {
  const cell = CELLS[Number(location.hash.match(/^#cell-(\d+)$/)?.[1]) - 1];
  if (cell) openCell(cell, CELLS.length);
  else dialog.close();
}

for (const header of cellTable.tHead.rows[0].cells) header.addEventListener("click", () => sortBy(header));
cellTable.addEventListener("click", (event) => {
  if (getSelection().isCollapsed) event.target.closest("tbody")?.querySelector("a").click();
});
byId("find").addEventListener("input", filter);
byId("verdict").addEventListener("change", filter);
byId("more").addEventListener("click", () => { view.limit = Infinity; filter(); });
byId("tile-filter").addEventListener("click", () => { view.tile = null; filter(); });
dialog.addEventListener("close", () => {
  if (!dialog.open && location.hash.startsWith("#cell-")) location.replace("#closed"); // no such element, so no scrolling
});
addEventListener("DOMContentLoaded", () => {
  addEventListener("hashchange", followAddress);
  followAddress();
});

if (AXES.length > 0) startGrid();
filter();
