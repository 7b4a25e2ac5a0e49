// The two pictures of a request. Both are drawn at their size on screen, so that labels stay legible on a phone.

const figure = (value) => value.toLocaleString("en", { maximumSignificantDigits: 2 });
const label = (x, y, text, anchor = "middle") => shape("text", { x, y, "text-anchor": anchor }, String(text));

// Round numbers from 0 to `last`, at most about `most` of them.
function ticks(last, most) {
  const step = 2 ** Math.max(0, Math.ceil(Math.log2((last + 1) / Math.max(2, most))));
  return Array.from({ length: Math.floor(last / step) + 1 }, (_, index) => index * step);
}

function errorChart({ live, floor }, firstDifference, width) {
  const [left, right, top, bottom, height] = [64, width - 14, 20, 150, 186];
  const last = Math.max(live.length, floor.length) - 1;
  const peak = [...live, ...floor].reduce((most, value) => Math.max(most, value ?? 0), 0) || 1;
  const x = (index) => left + 6 + ((right - left - 6) * index) / Math.max(1, last);
  const y = (value) => bottom - ((bottom - top) * value) / peak;
  const line = (values) =>
    values.map((value, at) => (value === null ? "" : `${(values[at - 1] ?? null) === null ? "M" : "L"}${x(at)} ${y(value)}h0`));
  return shape(
    "svg",
    { width, height, role: "img", "aria-label": "Live's error and the floor at each output index" },
    [0, peak / 2, peak].map((value) => [
      shape("line", { class: "rule", x1: left, x2: right, y1: y(value), y2: y(value) }),
      label(left - 6, y(value) + 4, figure(value), "end"),
    ]),
    ticks(last, width / 60).map((index) => label(x(index), bottom + 15, index)),
    label((left + right) / 2, height - 4, "output index"),
    firstDifference !== null && [
      shape("line", { class: "parts", x1: x(firstDifference), x2: x(firstDifference), y1: top - 6, y2: bottom }),
      label(x(firstDifference), top - 9, "first difference", firstDifference > last / 2 ? "end" : "start"),
    ],
    shape("path", { class: "floor", d: line(floor).join("") }),
    shape("path", { class: "live", d: line(live).join("") }),
    live.map((value, at) =>
      value === null
        ? label(x(at), top + 10, "×")
        : last < 130 && shape("circle", { class: "dot", cx: x(at), cy: y(value), r: 2.5 },
            shape("title", {}, `index ${at}: live ${value}, floor ${floor[at] ?? "not finite"}`)),
    ),
  );
}

function unpack(layer) {
  const { one, steps, not_finite } = SHARED.map_scale;
  return [...atob(layer)].map((byte) => byte.charCodeAt(0)).map((n) => (n === not_finite ? Infinity : 2 ** ((n - one) / steps)));
}

// Blank is what rounding gives, so that a healthy cache looks empty. The scale ends at 32 times that, or at the largest error.
const scaleTop = (ratios) => 2 ** Math.ceil(Math.log2(ratios.reduce((most, ratio) => (Number.isFinite(ratio) ? Math.max(most, ratio) : most), 32)));
const heat = (ratio, top) => Math.min(1, Math.max(0, Math.log2(ratio) / Math.log2(top))).toFixed(2);
const about = (ratio) => (Number.isFinite(ratio) ? `about ${figure(ratio)} times what rounding gives` : "not finite");

function heatMap(layers, { title, width, bound, bin = 1, size, unit, scale, prompt }) {
  const columns = layers[0].length;
  const [left, top] = [38, 16];
  const across = (width - left - 10) / columns;
  const down = Math.max(7, Math.min(22, Math.floor(270 / layers.length)));
  const bottom = top + down * layers.length;
  const span = (at) => (bin === 1 ? at : `${at * bin} to ${Math.min((at + 1) * bin, size) - 1}`);
  const squares = layers.flatMap((ratios, layer) => ratios.map((ratio, at) => ({
    ratio,
    box: { x: left + at * across, y: top + layer * down, width: across, height: down },
    text: `layer ${layer}, ${unit} ${span(at)}: ${about(ratio)}`,
  })));
  const worst = squares.reduce((most, square) => (square.ratio > most.ratio ? square : most));
  const end = left + (across * prompt) / bin;
  const picture = shape(
    "svg",
    { width, height: bottom + 36, role: "img", "aria-label": `KV error by layer and ${title}` },
    shape("rect", { class: "ground", x: left, y: top, width: across * columns, height: bottom - top }),
    squares.map(({ ratio, box, text }) => shape("rect", { class: "heat", ...box, "fill-opacity": heat(ratio, scale) }, shape("title", {}, text))),
    squares.map(({ ratio, box }) =>
      ratio > (bound ?? Number.MAX_VALUE) && shape("circle", { class: "over", cx: box.x + across / 2, cy: box.y + down / 2, r: Math.min(2.2, across / 2.5) })),
    shape("rect", { class: "worst", ...worst.box }),
    prompt < size && [
      shape("line", { class: "parts", x1: end, x2: end, y1: 4, y2: bottom }),
      label(end + (end > width / 2 ? -4 : 4), 11, "the prompt ends", end > width / 2 ? "end" : "start"),
    ],
    ticks(layers.length - 1, (bottom - top) / 22).map((layer) => label(left - 5, top + (layer + 0.5) * down + 4, layer, "end")),
    ticks(columns - 1, (width - left) / (bin === 1 ? 22 : 50)).map((at) => label(left + (at + (bin === 1 ? 0.5 : 0)) * across, bottom + 14, at * bin)),
    label(left + (across * columns) / 2, bottom + 30, title),
    shape("text", { transform: `translate(10 ${(top + bottom) / 2}) rotate(-90)`, "text-anchor": "middle" }, "layer"),
  );
  return { picture, worst };
}

function heatScale(top) {
  const short = (ratio) => Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 2 }).format(ratio);
  const swatch = (ratio, at) => [
    shape("rect", { class: "ground", x: 38 + at * 40, width: 40, height: 10 }),
    shape("rect", { class: "heat", x: 38 + at * 40, width: 40, height: 10, "fill-opacity": heat(ratio, top) }),
    label(58 + at * 40, 23, `${short(ratio)}×`),
  ];
  const ratios = [0, 1, 2, 3, 4, 5].map((step) => top ** (step / 5));
  return shape("svg", { class: "scale", width: 280, height: 28, role: "img", "aria-label": "Scale, in times what rounding gives" }, ratios.map(swatch));
}

function kvMaps(map, width) {
  const [positions, keys, values] = [map.by_position, map.key_by_head, map.value_by_head].map((packed) => packed.map(unpack));
  const seen = (layers) => layers.length > 0 && layers[0].length > 0;
  const heads = [[`${map.sides[0]} head`, keys], [`${map.sides[1]} head`, values]].filter(([, layers]) => seen(layers));
  const narrow = (layers) => Math.min(width, 48 + Math.max(66, 12 * layers[0].length));
  const beside = heads.reduce((sum, [, layers]) => sum + narrow(layers) + 12, 0);
  const wide = width - beside > 480 ? width - beside : width;
  const scale = scaleTop([positions, keys, values].flat(2));
  const along = { title: "position", unit: "position", width: wide, bound: map.bounds.slot, bin: map.bin, size: map.positions, prompt: map.prompt };
  const maps = [
    seen(positions) && heatMap(positions, { ...along, scale }),
    ...heads.map(([title, layers]) => heatMap(layers, { title, unit: title, width: narrow(layers), bound: map.bounds.layer, scale })),
  ].filter(Boolean);
  const pictures = maps.map(({ picture }) => picture);
  return maps.length > 0 && [withReadout(pictures, ".heat", `The worst square is ${maps[0].worst.text}.`), heatScale(scale)];
}

// Rows are kinds of module or of state, in the order in which they run, and columns are layers.
function moduleMap({ layers, rows, roles, squares }, width, kind = "module") {
  const left = Math.min(0.45 * width, 12 + 6.2 * Math.max(...rows.map((row) => row.length)));
  const [top, down] = [4, 15];
  const across = Math.min(30, (width - left - 10) / layers);
  const bottom = top + down * rows.length;
  const fits = Math.floor((left - 8) / 5.6);
  const scale = scaleTop(squares.map(([, , ratio]) => ratio));
  const text = ([row, layer, ratio]) => `${roles[row].replace("{n}", layer)}: ${about(ratio)}`;
  const worst = squares.reduce((most, one) => ((one[2] ?? Infinity) > (most[2] ?? Infinity) ? one : most));
  const square = (one) => {
    const [row, layer, ratio, wrong] = one;
    const place = { x: left + (layer ?? 0) * across, y: top + row * down, width: across * (layer === null ? layers : 1), height: down };
    return [
      shape("rect", { class: "ground judged", ...place }),
      shape("rect", { class: "heat", ...place, "fill-opacity": heat(ratio ?? Infinity, scale) }, shape("title", {}, text(one))),
      wrong && shape("circle", { class: "over", cx: place.x + place.width / 2, cy: place.y + down / 2, r: Math.min(3, across / 2.5) }),
    ];
  };
  const pictures = [
    shape(
      "svg",
      { id: `${kind}-map`, width, height: bottom + 36, role: "img", "aria-label": `Error by layer and ${kind}` },
      squares.map(square),
      rows.map((row, at) => label(left - 5, top + at * down + 11, row.length > fits ? `…${row.slice(1 - fits)}` : row, "end")),
      ticks(layers - 1, (across * layers) / 24).map((layer) => label(left + (layer + 0.5) * across, bottom + 14, layer)),
      label(left + (across * layers) / 2, bottom + 30, "layer"),
    ),
  ];
  return [withReadout(pictures, ".heat", `The worst square is ${text(worst)}.`), heatScale(scale)];
}
