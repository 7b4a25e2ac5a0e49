// One cell's evidence, in a dialog. It has an address, #cell-3, so that a reviewer can link to it.

const dialog = byId("detail");
let redraw = () => {}; // the open request's pictures, at the dialog's new width
const roomForPictures = () => dialog.querySelector("header").clientWidth - 16; // less the scroll bar that the content brings

function token(piece, title, kind = "") {
  const text = piece.replaceAll("\n", "↵").replaceAll("\t", "⇥").replaceAll(" ", "·") || "∅";
  return el("span", { class: `token ${kind}`, title }, text);
}

function outputBox(output, firstDifference) {
  const flag = (text) => el("span", { class: "flag" }, text);
  const kind = (at) => (firstDifference === null || at < firstDifference ? "" : at === firstDifference ? "parts" : "after");
  const [parting, ...rest] = [...(output.other ?? "")];
  const content = output.pieces
    ? output.pieces.map((piece, at) => [
        at === firstDifference && flag(`differs at ${at}`),
        at === output.eos_at && flag("EOS"),
        token(piece, `index ${at}, id ${output.ids[at] ?? "unknown"}`, kind(at)),
      ])
    : [output.same, parting && [flag("differs"), el("mark", {}, parting), rest.join("")]];
  const title = el("h4", {}, output.side, " ", el("span", { class: "quiet" }, output.size));
  const box = el("div", { class: "box output" }, content);
  return el("div", {}, title, output.pieces ? withReadout([box], ".token") : box);
}

function topFive(top) {
  const entry = (one) => one && [token(one.piece, `id ${one.id}`), " ", el("span", { class: "quiet" }, one.value)];
  const rows = top.rows.map((rank, at) => [at + 1, ...rank.map((one) => entry(one) ?? "-")]);
  return [el("h3", {}, top.title), el("p", {}, top.note), table([top.columns, ...rows])];
}

function moduleView({ picture, faults, matches, correction }, width) {
  const folded = (title, ...content) => el("details", {}, el("summary", {}, title), content);
  return [
    picture.squares.length > 0 && [
      el("h3", {}, "Error by layer and module"),
      note("Each module is computed from live's own inputs, so its error is its own. A dot marks one that is wrong. Where there is no square, live showed nothing."),
      moduleMap(picture, width),
    ],
    faults.length > 0 && folded(`All ${faults.length} faulty modules`, pairs(faults)),
    matches.length > 0 && folded("How the activations were matched", table(matches), note(correction)),
  ];
}

// Only a data URL is shown, so that a record cannot make the page fetch anything.
function pictureView({ name, width, height, preview }) {
  const image = preview.startsWith("data:image/jpeg;base64,") && el("img", { src: preview, alt: name });
  return el("figure", {}, image, el("figcaption", { class: "quiet" }, `${name}, ${width} × ${height} pixels`));
}

// The two texts side by side. What lies between their common start and their common end is marked.
function renderingsView(texts) {
  if (texts.length === 0) return null;
  const [ours, theirs] = texts.map((text) => [...text]);
  const shared = (a, b) => [...a, null].findIndex((letter, at) => letter !== b[at]);
  const start = shared(ours, theirs);
  const end = shared(ours.slice(start).reverse(), theirs.slice(start).reverse());
  const box = (title, letters) => {
    const parts = [letters.slice(0, start), letters.slice(start, letters.length - end), letters.slice(letters.length - end)];
    const [before, changed, after] = parts.map((part) => part.join(""));
    return el("div", {}, el("h4", {}, title), el("div", { class: "box passage" }, before, el("mark", {}, changed), after));
  };
  return [el("h3", {}, "The two renderings"), el("div", { class: "halves renderings" }, box("The model's template", ours), box("Live", theirs))];
}

function requestView(request, cellFinding, width) {
  const { steps, map, modules, states } = request;
  return [
    !cellFinding.includes(request.finding) && el("p", {}, request.finding),
    pairs(request.facts),
    modules && moduleView(modules, width),
    el("h3", {}, "Prompt ", el("span", { class: "quiet" }, request.prompt_size)),
    el("div", { class: "box passage", tabindex: 0 }, data(`passage-${request.passage}`)),
    renderingsView(request.renderings),
    el("h3", {}, "Outputs"),
    el("div", { class: "beside" },
      request.pictures.map(pictureView),
      el("div", { class: "halves outputs" }, request.outputs.map((output) => outputBox(output, request.first_difference)))),
    request.top && topFive(request.top),
    request.ratios.length > 0 && [el("h3", {}, "Live's error, in times what rounding gives"), table(request.ratios)],
    steps.live.length > 0 && [
      el("h3", {}, "Error along the output"),
      note("RMS error against the oracle, along live's own tokens. Solid: live. Dashed: what rounding gives." +
        (steps.live.includes(null) ? " A cross marks a value that is not finite." : "")),
      withReadout([errorChart(steps, request.first_difference, width)], ".dot"),
    ],
    map && [
      el("h3", {}, "KV error by layer"),
      note("Live's error in times what rounding gives, so blank is healthy. A dot marks a square over the bound, and a frame the worst."),
      kvMaps(map, width),
    ],
    states && [
      el("h3", {}, "Error in the other states"),
      note("Each state against its own floor. A dot marks one over the bound, and a layer without a square shows none."),
      moduleMap(states, width, "state"),
    ],
    request.errors.length > 0 && [el("h3", {}, "Size of the error"), request.errors_note && note(request.errors_note), table(request.errors)],
    request.timings.length > 0 && [
      el("h3", {}, "Timings"),
      request.not_comparable && el("p", {}, el("b", {}, "Not comparable: "), request.not_comparable),
      table(request.timings),
    ],
  ];
}

function requestTabs(cell) {
  const panel = el("div", { id: "request" });
  const choose = (chosen) => {
    tabs.forEach((tab, at) => tab.setAttribute("aria-pressed", at === chosen));
    const width = roomForPictures();
    replace(panel, requestView(cell.requests[chosen], cell.finding, width));
    redraw = () => roomForPictures() !== width && choose(chosen);
  };
  const tabs = cell.requests.map((request, at) =>
    el("button", { click: () => choose(at) }, request.name, " ", badge(request.verdict),
      at === cell.opens_at && cell.requests.length > 1 && el("small", {}, " sets the verdict"),
      request.first_difference !== null && el("small", {}, ` · differs at token ${request.first_difference}`)));
  choose(cell.opens_at);
  return [el("h3", {}, "Requests"), el("div", { class: "tabs" }, tabs), panel];
}

function probeView(probe) {
  const answers = probe.requests.map((one) => [el("p", {}, el("b", {}, one.request), ": ", one.answer), table(one.table)]);
  return el("div", { class: "probe" },
    el("p", {}, el("b", {}, probe.probe), ": ", probe.answer),
    answers.length > 0 && el("details", {}, el("summary", {}, "By request"), answers));
}

function commandView(id, title, command) {
  const text = el("pre", { class: "box", id }, command);
  const copy = async ({ target }) => {
    getSelection().selectAllChildren(text); // which also serves where the page may not use the clipboard
    const copied = await navigator.clipboard?.writeText(command).then(() => true, () => false);
    target.textContent = copied || document.execCommand("copy") ? "Copied" : "Selected";
  };
  return [el("h3", {}, `${title} `, el("button", { click: copy }, "Copy")), text];
}

// `order` is the list that Previous and Next walk along.
function openCell(shown, order) {
  const { number, verdict, name } = shown;
  const cell = data(`data-${number}`);
  const focused = dialog.open && dialog.contains(document.activeElement) && document.activeElement.id;
  const step = (by, id, text, title) => {
    const to = order[order.indexOf(shown) + by];
    return el("button", { id, "aria-label": title, title, "aria-disabled": String(!to), click: () => to && stepTo(to.number) }, text);
  };
  const title = el("h2", { id: "detail-title" }, `Cell ${number} `, badge(verdict));
  const close = el("button", { id: "close", click: () => dialog.close() }, "Close");
  replace(dialog, el("header", {}, title, step(-1, "previous", "‹", "Previous cell"), step(1, "next", "›", "Next cell"), close));
  if (!dialog.open) dialog.showModal();
  redraw = () => {};
  filled(dialog, {}, [
    name && note(name),
    el("p", { class: "finding" }, cell.finding),
    pairs(cell.facts),
    cell.repro && commandView("repro", "Shrink this cell, and write a reproducer", cell.repro),
    cell.rerun && commandView("rerun", "Rerun this cell", cell.rerun),
    el("p", { class: "terms" }, [...byId("terms").cloneNode(true).childNodes]),
    cell.bringup.length > 0 && [el("h3", {}, "Bring-up"), pairs(cell.bringup)],
    cell.requests.length > 0 && requestTabs(cell),
    renderingsView(cell.renderings),
    cell.probes.length > 0 && [el("h3", {}, "Probes"), cell.probes.map(probeView)],
    el("div", { class: "halves" },
      cell.config.length > 0 && el("div", {}, el("h3", {}, "Config"), pairs(cell.config)),
      cell.provenance.length > 0 && el("div", {}, el("h3", {}, "Provenance"), pairs(cell.provenance))),
  ]);
  dialog.scrollTop = 0;
  ((focused && byId(focused)) || close).focus();
}

addEventListener("resize", () => dialog.open && redraw());
