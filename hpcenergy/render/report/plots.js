// Draws each figure from the JSON in it, and adds saving, zoom and the crosshair.
// The body's data-state says when all are drawn.
function added(parent, tag, properties) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function addSaving(figure, tools) {
  for (const form of ["png", "svg"]) {
    added(tools, "button", { textContent: `Save ${form.toUpperCase()}` }).onclick = async () => {
      const href = await figure.view.toImageURL(form, form === "png" ? 2 : 1);
      Object.assign(document.createElement("a"), { href, download: `${figure.id}.${form}` }).click();
    };
  }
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
  const watts = (value) => (value === null ? "unknown" : `${Math.round(value).toLocaleString("en")} W`);
  figure.onmouseleave = () => (line.hidden = true);
  figure.onmousemove = (event) => {
    const { left, value } = placeOf(figure, event);
    // The rows of each part are in order of time, so the last one that has begun stays.
    const parts = new Map(rows.filter((row) => row.time <= value).map((row) => [row.domain, row.mean]));
    const values = [...parts.values()];
    const total = values.includes(null) ? null : values.reduce((sum, one) => sum + one, 0);
    const lines = [...parts, ["Total", total]].map(([name, one]) => `${name}: ${watts(one)}`);
    text.textContent = [`${+value.toPrecision(5)} ${figure.dataset.timeUnit}`, ...lines].join("\n");
    text.className = left > figure.clientWidth / 2 ? "left" : "";
    line.style.left = `${left}px`;
    line.hidden = false;
  };
}

Promise.all(
  [...document.querySelectorAll("figure")].map(async (figure) => {
    const specification = JSON.parse(figure.firstElementChild.textContent);
    const options = { actions: false, renderer: figure.dataset.renderer };
    figure.view = (await vegaEmbed(figure, specification, options)).view;
    const tools = added(figure.parentElement, "div", { className: "tools" });
    if (figure.dataset.view) addZoom(figure, tools);
    if (figure.dataset.timeUnit) addCrosshair(figure, specification.datasets.power);
    addSaving(figure, tools);
  }),
).then(
  () => (document.body.dataset.state = "drawn"),
  (error) => {
    document.body.dataset.state = "failed";
    console.error(error);
  },
);
