// Sorts a table by a click on a heading, and filters it by name. A row stays below its parent.
{
  const PREFIXES = { n: 1e-9, u: 1e-6, m: 1e-3, k: 1e3, M: 1e6, G: 1e9, T: 1e12, P: 1e15 };
  const TIMES = { min: 60, h: 3600 };

  // Reads a cell such as "~1.5 kJ" as a number. A cell with no number gives NaN.
  const numberIn = (text) => {
    const [, digits, unit = ""] = text.replaceAll(",", "").match(/^[~< ]*([-+]?[\d.]+(?:e[-+]?\d+)?) ?([a-zA-Z]*)/) ?? [];
    return digits * (TIMES[unit] ?? (unit.length === 2 ? (PREFIXES[unit[0]] ?? 1) : 1));
  };
  // In words too, 2 comes before 10. Cells with no number come last in both directions.
  const compare = (a, b, isText, sign) => {
    const [x, y] = isText ? [NaN, NaN] : [a, b].map(numberIn);
    return isNaN(x) - isNaN(y) || sign * (x - y || a.localeCompare(b, "en", { numeric: true }));
  };

  for (const table of document.querySelectorAll("table")) {
    const rows = [...(table.tBodies[0]?.rows ?? [])];
    const root = { children: [] };
    const above = [root];
    for (const row of rows) {
      above.length = Math.min(above.length, +row.dataset.depth + 1);
      const node = { row, children: [] };
      above.at(-1).children.push(node);
      above.push(node);
    }
    const headings = [...table.tHead.rows[0].cells];
    headings.forEach((heading, column) => {
      heading.tabIndex = 0;
      heading.onkeydown = (event) => event.key === "Enter" && heading.click();
      heading.onclick = () => {
        const isText = "text" in heading.dataset;
        const textOf = ({ row }) => row.cells[column].firstChild?.textContent ?? "";
        const [first, second] = isText ? ["ascending", "descending"] : ["descending", "ascending"];
        const order = heading.ariaSort === first ? second : first;
        for (const other of headings) other.ariaSort = null;
        heading.ariaSort = order;
        const place = ({ row, children }) => {
          if (row) table.tBodies[0].append(row);
          children.sort((a, b) => compare(textOf(a), textOf(b), isText, order === "ascending" ? 1 : -1)).forEach(place);
        };
        place(root);
      };
    });
    if (rows.length < 6) continue;
    const tools = Object.assign(document.createElement("div"), { className: "tools" });
    const filter = Object.assign(document.createElement("input"), { type: "search", placeholder: "Filter by name" });
    filter.ariaLabel = filter.placeholder;
    const nothing = Object.assign(document.createElement("p"), { role: "status" });
    filter.oninput = () => {
      const show = ({ row, children }, isInMatch) => {
        const matches = isInMatch || row?.cells[0].textContent.toLowerCase().includes(filter.value.toLowerCase());
        const isShown = children.map((child) => show(child, matches)).includes(true) || matches;
        if (row) row.hidden = !isShown;
        return isShown;
      };
      nothing.textContent = show(root, false) ? "" : `No row has "${filter.value}" in its name.`;
    };
    tools.append(filter);
    table.parentElement.before(tools);
    table.after(nothing);
  }
}
