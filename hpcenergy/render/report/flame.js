// Draws a flame graph of [name, joules, children]. A click or a finding's link zooms to a bar, and a search marks names.
for (const section of document.querySelectorAll(".flame")) {
  const root = JSON.parse(section.querySelector("script").textContent);
  const [search, status, graph] = ["input", "output", ".bars"].map((name) => section.querySelector(name));
  const ROW = 19;
  let path = [root];

  const energy = (joules) => {
    const [unit, size] = [["GJ", 1e9], ["MJ", 1e6], ["kJ", 1e3]].find(([, least]) => joules >= least) ?? ["J", 1];
    return `${+(joules / size).toPrecision(3)} ${unit} (${((100 * joules) / root[1]).toFixed(1)}%)`;
  };
  const matches = (name) => search.value !== "" && name.toLowerCase().includes(search.value.toLowerCase());
  const matched = ([name, joules, children]) =>
    matches(name) ? joules : children.reduce((sum, child) => sum + matched(child), 0);
  const colour = (name) =>
    name.startsWith("(") ? "#e4e7eb" : `hsl(${[...name].reduce((sum, c) => sum + c.charCodeAt(0), 0) % 45} 90% 78%)`;

  const draw = () => {
    const bars = [];
    const add = (own, left, width) => {
      const [name, joules] = own.at(-1);
      const bar = Object.assign(document.createElement("button"), { textContent: name, title: `${name}\n~${energy(joules)}` });
      Object.assign(bar.style, { left: `${100 * left}%`, width: `${100 * width}%`, top: `${ROW * (own.length - 1)}px` });
      bar.style.background = matches(name) ? "#c9a0f0" : colour(name);
      bar.ariaCurrent = path.length > 1 && own.length === path.length;
      bar.onclick = () => ((path = own), draw());
      bars.push([bar, own.length]);
    };
    const addCallees = (own, left) => {
      for (const child of own.at(-1)[2]) {
        const width = child[1] / path.at(-1)[1];
        if (width >= 0.004) add([...own, child], left, width), addCallees([...own, child], left);
        left += width;
      }
    };
    path.forEach((_, depth) => add(path.slice(0, depth + 1), 0, 1));
    addCallees(path, 0);
    graph.replaceChildren(...bars.map(([bar]) => bar));
    graph.style.height = `${ROW * bars.reduce((most, [, depth]) => Math.max(most, depth), 0)}px`;
    const found = matched(root) ? `Matches: ~${energy(matched(root))}` : `No bar has "${search.value}" in its name.`;
    status.textContent = search.value ? found : `${path.at(-1)[0]}: ~${energy(path.at(-1)[1])}`;
  };
  search.oninput = draw;
  for (const link of document.querySelectorAll("a[data-bar]")) {
    link.onclick = (event) => {
      event.preventDefault();
      path = JSON.parse(link.dataset.bar).reduce((above, n) => [...above, above.at(-1)[2][n]], [root]);
      search.value = "";
      draw();
      const bar = graph.children[path.length - 1];
      bar.scrollIntoView({ block: "center" });
      bar.focus();
    };
  }
  draw();
}
