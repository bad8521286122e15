// Draws each figure from the JSON in it, and adds saving, zoom and the crosshair.
// The body's data-state says when all are drawn.
function added(parent, tag, properties) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// Saves what is in view at full width, below the titles of the plot and the page.
function addSaving(figure, tools, text) {
  for (const form of ["png", "svg"]) {
    added(tools, "button", { textContent: `Save ${form.toUpperCase()}` }).onclick = async () => {
      const specification = JSON.parse(text);
      const subtitle = [...document.querySelectorAll("header > *")].map((line) => line.textContent.match(/.{1,120}(?: |$)|.{120}/g) ?? []);
      specification.title = { text: figure.parentElement.querySelector("h2").textContent, subtitle: subtitle.flat() };
      for (const signal of specification.params) {
        if (signal.name === figure.dataset.view) signal.value = figure.view.signal(signal.name);
      }
      const { view, finalize } = await vegaEmbed(document.createElement("div"), specification, { renderer: "none" });
      const href = await view.toImageURL(form, form === "png" ? 2 : 1);
      finalize();
      Object.assign(document.createElement("a"), { href, download: `${figure.id}.${form}` }).click();
    };
  }
}

// Narrows a plot that zooms until it fits a small screen, with room for its axes.
function fit(specification, room) {
  const signal = specification.params.find(({ name }) => name === "plot_width");
  signal.value = Math.max(Math.min(signal.value, room - 110), 200);
  for (const part of specification.vconcat ?? [specification]) part.width = signal.value;
}

// Tells where the pointer is: in pixels from the figure's edge, and on the x axis, within what is in view.
function placeOf(figure, event) {
  const { view } = figure;
  const edge = figure.getBoundingClientRect().left - figure.scrollLeft;
  const start = figure.querySelector("canvas, svg").getBoundingClientRect().left + view.padding().left + view.origin()[0];
  const width = view.signal("plot_width");
  const part = Math.min(Math.max((event.clientX - start) / width, 0), 1);
  const [begin, end] = view.signal(figure.dataset.view);
  return { left: start - edge + part * width, value: begin + part * (end - begin) };
}

function addZoom(figure, tools) {
  const whole = figure.view.signal(figure.dataset.view);
  const box = added(figure, "div", { className: "box", hidden: true });
  const reset = added(tools, "button", { textContent: "Reset zoom", disabled: true });
  const show = (view) => {
    figure.view.signal(figure.dataset.view, view).runAsync();
    reset.disabled = view === whole;
  };
  reset.onclick = figure.ondblclick = () => show(whole);
  figure.onmousedown = (down) => {
    if (down.button || down.target === figure) return;
    down.preventDefault();
    const first = placeOf(figure, down);
    const ends = (event) => [first, placeOf(figure, event)].sort((a, b) => a.left - b.left);
    window.onmousemove = (event) => {
      const [from, to] = ends(event);
      Object.assign(box.style, { left: `${from.left}px`, width: `${to.left - from.left}px` });
      box.hidden = false;
    };
    window.onmouseup = (event) => {
      const [from, to] = ends(event);
      window.onmousemove = window.onmouseup = null;
      box.hidden = true;
      if (to.left - from.left > 4 && to.value - from.value > whole[1] * 1e-9) show([from.value, to.value]);
    };
  };
}

function addCrosshair(figure, rows) {
  const line = added(figure, "div", { className: "crosshair", hidden: true });
  const text = added(line, "div");
  const isEstimated = ({ domain, gap }) => gap || domain.includes("~");
  const watts = (parts) =>
    parts.some(({ mean }) => mean === null)
      ? "unknown"
      : `${parts.some(isEstimated) ? "~" : ""}${Math.round(parts.reduce((sum, { mean }) => sum + mean, 0)).toLocaleString("en")} W`;
  let pointer = null;
  const draw = () => {
    line.hidden = !pointer;
    if (!pointer) return;
    const { left, value } = placeOf(figure, pointer);
    const [begin, end] = figure.view.signal(figure.dataset.view);
    // The rows of each part are in order of time, so the last one that has begun stays.
    const parts = [...new Map(rows.filter((row) => row.time <= value).map((row) => [row.domain, row])).values()];
    text.textContent = [
      `${value.toFixed(Math.max(Math.ceil(3 - Math.log10(end - begin)), 0))} ${figure.dataset.timeUnit}`,
      ...parts.map((part) => `${part.domain}: ${watts([part])}${part.gap ? " (no readings here)" : ""}`),
      `Total: ${watts(parts)}`,
    ].join("\n");
    text.className = left > figure.clientWidth / 2 ? "left" : "";
    line.style.left = `${left}px`;
  };
  figure.onmousemove = (event) => ((pointer = event), draw());
  figure.onmouseleave = () => ((pointer = null), draw());
  figure.view.addSignalListener(figure.dataset.view, draw);
}

Promise.all(
  [...document.querySelectorAll("figure")].map(async (figure) => {
    const text = figure.firstElementChild.textContent;
    const specification = JSON.parse(text);
    if (figure.dataset.view) fit(specification, figure.parentElement.clientWidth);
    const options = { actions: false, renderer: figure.dataset.renderer };
    figure.view = (await vegaEmbed(figure, specification, options)).view;
    const tools = Object.assign(document.createElement("div"), { className: "tools" });
    figure.before(tools);
    if (figure.dataset.view) addZoom(figure, tools);
    if (figure.dataset.timeUnit) addCrosshair(figure, specification.datasets.power);
    addSaving(figure, tools, text);
  }),
).then(
  () => (document.body.dataset.state = "drawn"),
  (error) => {
    document.body.dataset.state = "failed";
    console.error(error);
  },
);
