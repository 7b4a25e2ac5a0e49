// The grid and the table. The table's own rows are the list of cells, so that nothing is stored twice.

const AXES = SHARED.axes;
const FIRST_AXIS = 2; // after the number and the verdict
const LINES_IN_SIGHT = 12; // of the grid
const cellTable = byId("cells");
const CELLS = [...cellTable.tBodies].map((body, index) => {
  const texts = [...body.rows[0].cells].map((td) => td.textContent);
  const values = texts.slice(FIRST_AXIS, FIRST_AXIS + AXES.length);
  const settings = AXES.map((key, at) => `${key}=${values[at]}`);
  const { verdict, worst, fails, differs } = body.dataset;
  const flags = { fails: fails !== undefined, differs: differs !== undefined };
  return { number: index + 1, body, texts, values, name: settings.join(", "), verdict, worst, ...flags };
});
const COLUMNS = [...cellTable.tHead.rows[0].cells].map((th) => th.textContent.toLowerCase().replaceAll(" ", "_"));
// `found` is what the sort and the filters leave, in order, whether or not it is all on the page yet.
const view = { order: CELLS, found: CELLS, tile: null, sort: null, limit: SHARED.rows_at_first };

const collator = new Intl.Collator("en", { numeric: true });
const numeric = (text) => (text === "NaN" ? Number.MAX_VALUE : text.trim() === "" ? NaN : Number(text.replace(/^over |,(?=\d{3})/g, "")));

// Numbers by size, then words.
function natural(one, other) {
  const [a, b] = [numeric(one), numeric(other)];
  return isNaN(a) || isNaN(b) ? isNaN(a) - isNaN(b) || collator.compare(one, other) : a - b;
}

function filter() {
  const matches = finder(byId("find").value, CELLS, COLUMNS);
  const verdict = byId("verdict").value;
  const wanted = (cell) => (!verdict || cell.verdict === verdict) && (!view.tile || view.tile.has(cell)) && matches(cell);
  view.found = view.order.filter(wanted);
  const shown = new Set(view.found.slice(0, view.limit));
  for (const cell of CELLS) cell.body.hidden = !shown.has(cell);
  const counts = view.found.length === CELLS.length
    ? `Showing ${shown.size} of ${CELLS.length} cells.`
    : `${view.found.length} of ${CELLS.length} cells match${shown.size < view.found.length ? `; showing the first ${shown.size}` : ""}.`;
  byId("shown").textContent = `${counts} Choose a cell to see its evidence.`;
  byId("more").hidden = shown.size === view.found.length;
  byId("tile-filter").hidden = !view.tile;
}

function sortBy(column, sign) {
  const header = cellTable.tHead.rows[0].cells[column];
  view.sort = [column, sign];
  for (const other of header.parentNode.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const key = (cell) => (column === 1 ? String(SHARED.verdicts.indexOf(cell.verdict)) : cell.texts[column]);
  const blank = (cell) => key(cell) === "-" || key(cell) === "none";
  view.order = [...CELLS].sort((a, b) => blank(a) - blank(b) || sign * natural(key(a), key(b)));
  for (const cell of view.order) cellTable.append(cell.body);
  filter();
}

const size = (cell) => numeric(cell.worst) || 0;

// Negative if `a` is the worse cell.
const byUrgency = (a, b) => b.fails - a.fails || SHARED.verdicts.indexOf(a.verdict) - SHARED.verdicts.indexOf(b.verdict) || size(b) - size(a);
const worstOf = (cells) => cells.reduce((worst, cell) => (byUrgency(cell, worst) < 0 ? cell : worst));

function chooseTile(cells, name) {
  view.tile = new Set(cells);
  byId("tile-filter").textContent = `${name} ✕`;
  filter();
}

function tile(cells, name, caption) {
  if (!cells) return null;
  const { verdict, fails, differs, worst } = worstOf(cells);
  const byGate = fails && verdict !== "drift";
  const alike = cells.filter((cell) => (byGate ? cell.fails : cell.verdict === verdict)).length;
  const remark = [
    worst !== "-" && (worst === "NaN" ? worst : `${worst}×`),
    cells.length > 1 && `${alike} of ${cells.length} cells`,
    (byGate || (cells.length === 1 && !fails)) && differs && "tokens differ",
  ];
  const click = () => {
    if (cells.length === 1) return visit(cells[0].number);
    chooseTile(cells, name);
    byId("results").scrollIntoView();
  };
  return el("button", { class: `tile ${fails ? "drift" : verdict}`, title: name, click },
    caption && el("small", {}, caption), byGate ? `${SHARED.signs.drift} fails the gate` : `${SHARED.signs[verdict]} ${verdict}`, el("small", {}, remark.filter(Boolean).join(", ")));
}

const valuesOf = (axis) => [...new Set(CELLS.map((cell) => cell.values[axis]))].sort(natural);

// The values down the grid: in their own order, or those with the worst cells first.
function linesOf(axis) {
  if (!byId("worst-first").checked) return valuesOf(axis);
  const worst = [...CELLS].sort(byUrgency).filter((cell) => cell.fails || !["noise", "exact"].includes(cell.verdict));
  return [...new Set([...worst.map((cell) => cell.values[axis]), ...valuesOf(axis)])];
}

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
    return replace(byId("grid"), el("div", { class: "flow" }, linesOf(down).map((row) => tile(at(row, null), `${AXES[down]}=${row}`, row))));
  }
  const columns = valuesOf(across);
  const head = el("tr", {}, el("th", {}, AXES[down]), columns.map((column) => el("th", { scope: "col" }, `${AXES[across]}=${column}`)));
  const rows = linesOf(down).map((row) =>
    el("tr", {}, el("th", { scope: "row" }, row),
      columns.map((column) => el("td", {}, tile(at(row, column), `${AXES[down]}=${row}, ${AXES[across]}=${column}`)))));
  replace(byId("grid"), el("table", {}, el("thead", {}, head), el("tbody", {}, rows)));
}

// It starts on the axis that the failures follow, or else the one with the most values, crossed with the next one that fills a fair part of the grid.
function startGrid() {
  const sizes = AXES.map((_, axis) => valuesOf(axis).length);
  const tells = (axis) => SHARED.telling.includes(axis);
  const [down, ...others] = AXES.map((_, axis) => axis).sort((a, b) => tells(b) - tells(a) || sizes[b] - sizes[a]);
  const places = (axis) => new Set(CELLS.map((cell) => JSON.stringify([cell.values[down], cell.values[axis]]))).size;
  const across = others.find((axis) => places(axis) > sizes[down] && 3 * places(axis) > sizes[down] * sizes[axis]) ?? -1;
  const options = (chosen) => AXES.map((key, axis) => el("option", { value: axis, selected: axis === chosen }, key));
  filled(byId("down"), { change: drawGrid }, options(down));
  filled(byId("across"), { change: drawGrid }, [el("option", { value: -1 }, "nothing"), options(across)]);
  filled(byId("worst-first"), { change: drawGrid }, []).checked = sizes[down] > LINES_IN_SIGHT;
  byId("matrix").hidden = false;
  drawGrid();
}

// All that the reader chose is kept in the history's entry, so that Back and a reload bring it back.
const CONTROLS = ["find", "verdict", "down", "across"];

function keepView() {
  const tile = view.tile && [[...view.tile].map((cell) => cell.number), byId("tile-filter").textContent.slice(0, -2)];
  const values = CONTROLS.map((id) => byId(id).value);
  const kept = { cells: CELLS.length, axes: AXES, values, tile, sort: view.sort, limit: view.limit, worstFirst: byId("worst-first").checked };
  history.replaceState({ ...history.state, view: kept }, "");
}

function restoreView({ cells, axes, values, tile, sort, limit, worstFirst }) {
  if (cells !== CELLS.length || String(axes) !== String(AXES)) return; // a later run has written the page anew
  CONTROLS.forEach((id, at) => (byId(id).value = values[at]));
  byId("worst-first").checked = worstFirst;
  view.limit = limit;
  if (sort && sort[0] < COLUMNS.length) sortBy(...sort);
  if (tile) chooseTile(tile[0].map((number) => CELLS[number - 1]), tile[1]);
  if (AXES.length > 0) drawGrid();
}

function followAddress() {
  const cell = CELLS[Number(location.hash.match(/^#cell-(\d+)$/)?.[1]) - 1];
  if (cell) openCell(cell, view.found.includes(cell) ? view.found : view.order);
  else dialog.close();
}

// Opening a cell adds one entry to the history, and closing it takes that entry away again.
function visit(number) {
  history.pushState({ ...history.state, opened: true }, "", `#cell-${number}`);
  followAddress();
}

function stepTo(number) {
  history.replaceState(history.state, "", `#cell-${number}`);
  followAddress();
}

function leaveCell() {
  if (dialog.open || !location.hash.startsWith("#cell-")) return;
  if (history.state?.opened) history.back();
  else history.replaceState(history.state, "", location.href.split("#")[0]);
}

for (const header of cellTable.tHead.rows[0].cells) {
  header.addEventListener("click", () => sortBy(header.cellIndex, header.getAttribute("aria-sort") === "ascending" ? -1 : 1));
}
document.querySelector("main").addEventListener("click", (event) => {
  const link = event.target.closest('a[href^="#cell-"]') ?? (getSelection().isCollapsed && event.target.closest("#cells tbody")?.querySelector("a"));
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  visit(Number(link.hash.slice("#cell-".length)));
});
byId("find").addEventListener("input", filter);
byId("verdict").addEventListener("change", filter);
byId("more").addEventListener("click", () => { view.limit = Infinity; filter(); });
byId("tile-filter").addEventListener("click", () => { view.tile = null; filter(); });
dialog.addEventListener("close", leaveCell);
for (const kind of ["click", "change", "input"]) document.querySelector("main").addEventListener(kind, keepView);
addEventListener("DOMContentLoaded", () => {
  addEventListener("hashchange", followAddress);
  followAddress();
});

if (AXES.length > 0) startGrid();
if (history.state?.view) restoreView(history.state.view);
filter();
