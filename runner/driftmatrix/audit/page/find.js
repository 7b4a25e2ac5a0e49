// What the Find box means. `input=128` names a whole value, and so leaves out 1280. Part of a path counts as whole, as in
// `operator=mlp`. A key may be any column, or one that all cells share. A verdict stands for that verdict alone, and any
// other word may stand anywhere in the row.

// The records' own word for what the table calls "unknown" or "not found".
const recorded = (value) => (value === "unknown" || value === "not found" ? `${value} unexplained` : value);

// A key may be given by its end, as `fast_norm` for engine.options.fast_norm, or by its start, as `first_diff`.
function valueReader(key, columns) {
  const names = [...columns, ...Object.keys(SHARED.fixed)];
  const ways = [(name) => name === key, (name) => name.endsWith(`.${key}`), (name) => name.startsWith(key)];
  const at = ways.map((way) => names.findIndex((name) => way(name.toLowerCase()))).find((index) => index >= 0);
  if (at === undefined) return null;
  if (names[at] === "verdict") return (cell) => cell.verdict;
  return (cell) => (at < columns.length ? recorded(cell.texts[at]) : SHARED.fixed[names[at]]).toLowerCase();
}

function test(word, cells, columns) {
  const [, key, value] = word.match(/^([^=]+)=(.*)$/) ?? (SHARED.verdicts.includes(word) ? [word, "verdict", word] : []);
  const own = key && valueReader(key, columns);
  if (!own) return (cell) => (cell.words ??= [...cell.texts, cell.body.rows[1].textContent].join(" ").toLowerCase()).includes(word);
  const parts = (text) => (/^[\d.,]+$/.test(text) ? ` ${text.replaceAll(",", "")} ` : ` ${text.replaceAll(/[^\p{L}\p{N}_]+/gu, " ").trim()} `);
  const whole = (cell) => value === "" || own(cell) === value || (parts(value).trim() !== "" && parts(own(cell)).includes(parts(value)));
  // Where no cell has it whole, letters may be part of a word, as in `cause=rope`.
  return cells.some(whole) || /\d$/.test(value) ? whole : (cell) => own(cell).includes(value);
}

function finder(typed, cells, columns) {
  const text = typed.toLowerCase().replaceAll(/\s*=\s*/g, "=").replaceAll(/\bfirst\s+(?=diff\w*=)/g, "first_");
  const tests = text.split(/,?\s+|,(?=[\w.]+=)|,$/).filter(Boolean).map((word) => test(word, cells, columns));
  return (cell) => tests.every((passes) => passes(cell));
}
