const all = (selector, root = document) => [...root.querySelectorAll(selector)];

function add(parent, tag, attributes = {}, text = "") {
  const space = tag === "svg" ? "http://www.w3.org/2000/svg" : parent.namespaceURI;
  const element = parent.appendChild(document.createElementNS(space, tag));
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

// The address alone says which task, score and series are shown, so Back and reloading can't part
// them from the controls.

const [taskMenu, scoreMenu] = all("nav select");
const nav = document.querySelector("nav");
const main = document.querySelector("main");
const address = () => new URLSearchParams(location.hash.slice(1));

function showChosen() {
  const asked = address();
  const choose = (elements, key) => (elements.find(e => e.dataset[key] === asked.get(key)) ?? elements[0]);
  const article = choose(all("article"), "task");
  if (!article) return;
  const sections = all("section", article);
  const { score } = choose(sections, "score").dataset;
  scoreMenu.replaceChildren(...sections.map(({ dataset }) => new Option(dataset.name, dataset.score)));
  taskMenu.value = article.dataset.task;
  scoreMenu.value = score;
  for (const other of all("article")) other.classList.toggle("unchosen", other !== article);
  for (const part of all("[data-score]")) part.classList.toggle("unchosen", part.dataset.score !== score);
  for (const figure of all("figure")) figure.show(asked.getAll("hide"));
  nav.hidden = false;
  clearReadOut();
  keepHeadersInSight();
}

// Gives a key of the address these values. Only a link makes a place to go Back from.
function go(key, values, isLink = false) {
  const asked = address();
  asked.delete(key);
  for (const value of values) asked.append(key, value);
  if (isLink) asked.delete("score");  // the summary is about the first
  history[isLink ? "pushState" : "replaceState"](null, "", `#${asked}`);
  showChosen();
}

scoreMenu.onchange = () => go("score", [scoreMenu.value]);
taskMenu.onchange = () => {
  const isPastStart = main.getBoundingClientRect().top < 0;
  go("task", [taskMenu.value]);
  if (isPastStart) main.scrollIntoView();
};
all("#summary a").forEach((link, index) => link.onclick = event => {
  if (event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go("task", [taskMenu.options[index].value], true);
  main.scrollIntoView();
});
addEventListener("popstate", showChosen);
addEventListener("pageshow", showChosen);

// A table scrolls sideways in a box of its own, in which a sticky header would ignore the page.
function keepHeadersInSight() {
  const top = nav.getBoundingClientRect().bottom;
  for (const table of all("table")) {
    const box = table.getBoundingClientRect();
    const scrolled = Math.min(top - box.top, box.height - table.tHead.offsetHeight);
    table.tHead.style.setProperty("--scrolled", `${Math.max(0, scrolled)}px`);
  }
}
addEventListener("scroll", keepHeadersInSight);
addEventListener("resize", keepHeadersInSight);

// The read-out

const readOut = document.querySelector("output");
// In pixels.
const REACH = 24;
const OVERLAP = 6;
const GAP = 12;

function centre(mark) {
  const { e: x, f: y } = mark.getScreenCTM();
  return { x, y };
}

// The nearest first, and of equals the one on top.
function near(marks, { x, y }, radius) {
  return [...marks].reverse().map(mark => [mark, centre(mark)])
    .map(([mark, at]) => [mark, Math.hypot(at.x - x, at.y - y)])
    .filter(([, distance]) => distance <= radius).sort((a, b) => a[1] - b[1]).map(([mark]) => mark);
}

function clearReadOut() {
  readOut.hidden = true;
  for (const mark of all(".read")) mark.classList.remove("read");
}

// Equal scores hide each other, so the marks that overlap this one are read too.
function read(mark, marks) {
  clearReadOut();
  if (!mark) return;
  const at = centre(mark);
  const { clientWidth, clientHeight } = document.documentElement;
  const lines = [...new Set([mark, ...near(marks, at, OVERLAP)])].map(m => m.getAttribute("aria-label"));
  mark.classList.add("read");
  readOut.hidden = false;
  for (let count = lines.length; count; count--) {
    const rest = count < lines.length ? [`and ${lines.length - count} more`] : [];
    readOut.textContent = [...lines.slice(0, count), ...rest].join("\n");
    if (readOut.offsetHeight <= clientHeight) break;
  }
  const beside = (place, size, room) => {
    const start = place + GAP + size <= room ? place + GAP : place - GAP - size;
    return `${Math.max(0, Math.min(start, room - size))}px`;
  };
  readOut.style.left = beside(at.x, readOut.offsetWidth, clientWidth);
  readOut.style.top = beside(at.y, readOut.offsetHeight, clientHeight);
}

function makeReadable(chart) {
  const marks = (root = chart) => all(".mark", root);
  chart.onpointermove = chart.onpointerdown = event =>
    read(near(marks(), { x: event.clientX, y: event.clientY }, REACH)[0], marks());
  chart.onpointerleave = event => { if (event.pointerType !== "touch") clearReadOut(); };
  chart.onblur = clearReadOut;
  chart.onkeydown = event => {
    if (event.key === "Escape") clearReadOut();
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -1, ArrowDown: 1 }[event.key];
    const rows = all(".series", chart).map(marks).filter(row => row.length);
    if (!step || !rows.length || event.altKey || event.metaKey) return;
    event.preventDefault();
    const current = chart.querySelector(".read");
    if (!current) return read(rows.at(-1)[0], marks());
    // Left and Right follow a series. Up and Down follow the scores at one length.
    const column = marks().filter(mark => mark.dataset.length === current.dataset.length);
    column.sort((a, b) => centre(a).y - centre(b).y);
    const path = /Up|Down/.test(event.key) ? column : rows.find(row => row.includes(current));
    read(path[path.indexOf(current) + step] ?? current, marks());
  };
}

addEventListener("scroll", clearReadOut);
addEventListener("resize", clearReadOut);

// The charts

function scoreAxis(data, lines) {
  const values = lines.flatMap(line => line.points.flatMap(p => [p.mean, ...(p.band ?? [])]));
  const [least, most] = data.bounds ?? (values.length ? [Math.min(...values), Math.max(...values)] : [0, 1]);
  const span = 1.08 * Math.max(most - least, 0.01);
  const bottom = (least + most - span) / 2;
  const unit = 10 ** Math.floor(Math.log10(span / 8));
  const step = unit * [1, 2, 5, 10].find(factor => factor * unit >= span / 8);
  const first = Math.ceil(bottom / step);
  const last = Math.floor((bottom + span) / step);
  const ticks = Array.from({ length: last - first + 1 }, (_, n) => +((first + n) * step).toPrecision(10));
  return { ticks, y: value => 100 - 100 * (value - bottom) / span };
}

function addMark(parent, line, x, y, attributes = {}) {
  const kind = line.hollow ? "mark hollow" : "mark";
  return add(add(parent, "svg", { x, y }), "path", { class: kind, d: line.marker, ...attributes });
}

const stroke = line => ({ class: "line", "stroke-width": line.width, "stroke-dasharray": line.dashes });

function draw(chart, data, lines) {
  const [low, high] = data.lengths;
  const { ticks, y } = scoreAxis(data, lines);
  const x = length => 100 * Math.log(length / low) / Math.log(high / low);
  chart.replaceChildren();
  add(chart, "rect", { class: "trained", width: `${x(data.trained)}%`, height: "100%" });
  for (const tick of ticks) {
    add(chart, "line", { class: "rule", x2: "100%", y1: `${y(tick)}%`, y2: `${y(tick)}%` });
    add(chart, "text", { y: `${y(tick)}%`, dx: -6, dy: 4, "text-anchor": "end" }, tick);
  }
  for (const tick of data.ticks) {
    add(chart, "text", { x: `${x(tick)}%`, y: "100%", dy: 16, "text-anchor": "middle" }, tick);
  }
  add(chart, "text", { x: "50%", y: "100%", dy: 36, "text-anchor": "middle" }, "length (tokens)");

  for (const line of [...lines].sort((a, b) => a.layer - b.layer)) {
    const group = add(chart, "g", { class: "series", style: `--colour: ${line.colour}` });
    line.group = group;
    const stretched = add(group, "svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" });
    const through = (points, value) => points.map(p => `${x(p.length)},${y(value(p))}`);
    const banded = line.points.filter(p => p.band);
    if (banded.length) {
      const border = [...through(banded, p => p.band[0]), ...through(banded, p => p.band[1]).reverse()];
      add(stretched, "polygon", { class: "band", points: border.join(" ") });
    }
    for (const { length, band } of banded) {
      const at = `${x(length)}%`;
      add(group, "line", { class: "whisker", x1: at, x2: at, y1: `${y(band[0])}%`, y2: `${y(band[1])}%` });
    }
    add(stretched, "polyline", { ...stroke(line), points: through(line.points, p => p.mean).join(" ") });
    for (const p of line.points) {
      const attributes = { role: "img", "aria-label": p.text, "data-length": p.length };
      addMark(group, line, `${x(p.length)}%`, `${y(p.mean)}%`, attributes);
    }
  }
}

for (const figure of all("figure")) {
  const data = JSON.parse(figure.querySelector("script").textContent);
  const chart = figure.querySelector(".chart");
  const keys = data.lines.map(line => line.key);
  figure.show = hidden => {
    boxes.forEach((box, index) => box.checked = !hidden.includes(keys[index]));
    draw(chart, data, data.lines.filter(line => !hidden.includes(line.key)));
  };
  const show = isShown => {
    const elsewhere = address().getAll("hide").filter(key => !keys.includes(key));
    go("hide", [...elsewhere, ...keys.filter((_, index) => !isShown(boxes[index], index))]);
  };
  const boxes = data.lines.map((line, index) => {
    const item = add(figure.querySelector(".legend"), "li");
    const label = add(item, "label");
    const box = add(label, "input", { type: "checkbox", autocomplete: "off" });
    const swatch = add(label, "svg", { class: "swatch", style: `--colour: ${line.colour}` });
    add(swatch, "line", { ...stroke(line), x2: "100%", y1: "50%", y2: "50%" });
    addMark(swatch, line, "50%", "50%");
    label.append(line.label);
    label.onpointerenter = label.onpointerleave = ({ type }) =>
      line.group?.classList.toggle("pointed", type === "pointerenter");
    box.onchange = () => show(each => each.checked);
    add(item, "button", { "aria-label": `only ${line.label}` }, "only").onclick = () => show((_, n) => n === index);
    return box;
  });
  for (const button of all(".controls button", figure)) button.onclick = () => show(() => button.value === "all");
  makeReadable(chart);
}
showChosen();

addEventListener("beforeprint", clearReadOut);
