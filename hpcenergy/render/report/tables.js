// Sorts a table by a click on a heading, and filters it by name. A row stays below its parent.
{
  const PREFIXES = { n: 1e-9, u: 1e-6, m: 1e-3, k: 1e3, M: 1e6, G: 1e9, T: 1e12, P: 1e15 };
  const TIMES = { min: 60, h: 3600 };

  // Reads a cell such as "~1.5 kJ" as a number, and any other as its words.
  const keyOf = (row, column) => {
    const text = row.cells[column].firstChild?.textContent ?? "";
    const found = column && text.replaceAll(",", "").match(/^[~< ]*([-+]?[\d.]+(?:e-?\d+)?) ?([a-zA-Z]*)/);
    if (!found) return /\w/.test(text) ? text : -Infinity;
    return found[1] * (TIMES[found[2]] ?? (found[2].length === 2 ? (PREFIXES[found[2][0]] ?? 1) : 1));
  };
  const compare = (a, b) =>
    typeof a === "number" && typeof b === "number" ? (a < b) - (a > b) : `${a}`.localeCompare(`${b}`);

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
        const isText = rows.some((row) => typeof keyOf(row, column) === "string");
        const [first, second] = isText ? ["ascending", "descending"] : ["descending", "ascending"];
        const sign = heading.ariaSort === first ? -1 : 1;
        for (const other of headings) other.ariaSort = null;
        heading.ariaSort = sign > 0 ? first : second;
        const place = ({ row, children }) => {
          if (row) table.tBodies[0].append(row);
          children.sort((a, b) => sign * compare(keyOf(a.row, column), keyOf(b.row, column))).forEach(place);
        };
        place(root);
      };
    });
    if (rows.length < 6) continue;
    const tools = Object.assign(document.createElement("div"), { className: "tools" });
    const filter = Object.assign(document.createElement("input"), { type: "search", placeholder: "Filter by name" });
    filter.ariaLabel = filter.placeholder;
    filter.oninput = () => {
      const show = ({ row, children }, isInMatch) => {
        const matches = isInMatch || row?.cells[0].textContent.toLowerCase().includes(filter.value.toLowerCase());
        const isShown = children.map((child) => show(child, matches)).includes(true) || matches;
        if (row) row.hidden = !isShown;
        return isShown;
      };
      show(root, false);
    };
    tools.append(filter);
    table.closest("section").append(tools);
  }
}
