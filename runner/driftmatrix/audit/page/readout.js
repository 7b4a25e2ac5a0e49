// Whatever has a value in its tooltip also gives it to a tap and to the arrow keys, in a line under the picture.

function neighbour(items, from, key) {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (step) return items[items.indexOf(from) + step];
  const [here, sign] = [from.getBoundingClientRect(), key === "ArrowDown" ? 1 : -1];
  const beyond = items.map((item) => [item, item.getBoundingClientRect()]).filter(([, box]) => sign * (box.y - here.y) > 1);
  const distance = ([, box]) => 1000 * Math.round(Math.abs(box.y - here.y)) + Math.abs(box.x - here.x);
  return beyond.sort((a, b) => distance(a) - distance(b))[0]?.[0];
}

function withReadout(pictures, selector, atFirst = "") {
  const line = el("p", { class: atFirst ? "readout" : "quiet", role: "status" }, atFirst);
  const hint = el("small", {}, "Choose a square, or use the arrow keys, for its value.");
  let current = null;
  const read = (item) => {
    current?.classList.remove("read");
    (current = item).classList.add("read");
    replace(line, item.title || item.textContent);
  };
  for (const picture of pictures.filter((one) => one.querySelector(selector))) {
    const click = ({ target }) => target.matches(selector) && read(target);
    const keydown = (event) => {
      if (!event.key.startsWith("Arrow")) return;
      event.preventDefault();
      const items = [...picture.querySelectorAll(selector)];
      read(items.includes(current) ? (neighbour(items, current, event.key) ?? current) : items[0]);
    };
    filled(picture, { tabindex: 0, click, keydown }, []).classList.add("readable");
  }
  return el("div", {}, el("div", { class: "maps" }, pictures), line, atFirst && hint);
}
