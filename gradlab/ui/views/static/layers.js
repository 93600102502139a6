// The layer list: a tree that folds and can be searched, the palette, and the selected layer's form.

const FOLD_ABOVE = 40; // rows
const DTYPES = ["float64", "float32", "float16", "bfloat16"];

function makeTree(send) {
  const list = h(".rows", { role: "tree" });
  const search = h("input.search", { type: "search", placeholder: "Search layers", ariaLabel: "Search layers" });
  const legend = h(".marks");
  let rows = [];
  let nodes = new Map();
  let parents = new Map();
  let opened = new Map(); // folds that were set, by the user or by the cursor
  let shownModel = null;
  let marked = [];
  let selected = null;
  let pointings = null;
  let hits = [];

  const isOpen = (name) => opened.get(name) ?? rows.length <= FOLD_ABOVE;
  const ancestors = (name) => (parents.get(name) ? [parents.get(name), ...ancestors(parents.get(name))] : []);

  function refold() {
    const query = search.value.trim().toLowerCase();
    hits = query ? rows.filter((row) => `${row.name} ${row.kind ?? ""}`.toLowerCase().includes(query)) : [];
    const found = new Set(hits.flatMap((row) => [row.name, ...ancestors(row.name)]));
    for (const row of rows) {
      const node = nodes.get(row.name);
      flag(node, "hidden", query ? !found.has(row.name) : !ancestors(row.name).every(isOpen));
      if ("inside" in row) node.ariaExpanded = String(Boolean(query) || isOpen(row.name));
    }
    list.dataset.empty = query && !hits.length ? "No layer matches." : "";
  }

  function mark(row, phase) {
    const status = row[phase];
    const node = h(`span.mark.${phase}.is-${status ?? "none"}`, {}, MARKS[status]);
    if (status) node.title = `${phase}: ${MEANINGS[status]}`;
    node.dataset.phase = phase;
    return node;
  }

  function drawRow(row) {
    const flagged = ["error", "warning", "unjudged", "affected"].includes(row.inside);
    const line = h(
      ".line",
      { title: `${row.name} ${row.kind ?? ""}${row.detail ? `(${row.detail})` : ""}${row.twin ? ` ↔ ${row.twin}` : ""}` },
      h("inside" in row ? "span.fold" : "span.leaf"),
      h("span.name", {}, row.label),
      h("span.kind", {}, row.kind, row.calls && ` ×${row.calls}`),
      flagged && h(`span.below.is-${row.inside}`, { title: `Inside: ${MEANINGS[row.inside]}` }, MARKS[row.inside]),
      row.dtype && h("span.badge", {}, row.dtype.replace("float", "f")),
      row.twin ? h("span.detail.twin", {}, h("bdi", {}, row.twin)) : h("span.detail", {}, row.detail),
      h("span.shape", {}, row.shape),
      mark(row, "forward"),
      mark(row, "backward"),
    );
    line.style.paddingLeft = `${Math.min(ancestors(row.name).length, 8) * 10}px`;
    const node = h(".row", { role: "treeitem" }, line, row.problem && h(".problem", {}, withCode(row.problem)));
    node.dataset.name = row.name;
    return node;
  }

  // Not a click: leaving a field commits an edit, which may redraw the rows before the button comes up.
  list.onmousedown = ({ target }) => {
    const name = target.closest(".gl-row")?.dataset.name;
    if (name === undefined) return;
    if (!target.matches(".gl-fold")) return send("select", { layer: name, phase: target.dataset.phase ?? null });
    opened.set(name, !isOpen(name));
    refold();
  };
  search.oninput = refold;
  search.onkeydown = ({ key }) => {
    const next = hits[(hits.findIndex((row) => row.name === selected) + 1) % hits.length];
    if (key === "Enter" && next) send("select", { layer: next.name });
  };

  return {
    list,
    search,
    legend,
    draw(listing) {
      if (listing.model !== shownModel) [opened, shownModel, search.value] = [new Map(), listing.model, ""];
      rows = listing.rows ?? [];
      parents = new Map(rows.map((row) => [row.name, row.parent]));
      if (!parents.has(selected) || !nodes.has(selected)) selected = null;
      nodes = new Map(rows.map((row) => [row.name, drawRow(row)]));
      const used = Object.keys(MARKS).filter((status) => rows.some((row) => [row.forward, row.backward].includes(status)));
      fill(legend, used.map((status) => h(`span.key.is-${status}`, {}, h("i", {}, MARKS[status]), MEANINGS[status])));
      const scrolled = list.scrollTop;
      fill(list, [...nodes.values()]);
      refold();
      list.scrollTop = scrolled;
    },
    point(focus) {
      for (const [node, name] of marked) flag(node, name, false);
      const row = nodes.get(focus.selected);
      const here = focus.cursor && nodes.get(focus.cursor[0])?.querySelector(`.gl-${focus.cursor[1]}`);
      marked = [[row, "selected"], [here, "here"]].filter(([node]) => node);
      for (const [node, name] of marked) flag(node, name, true);
      if (!row || (focus.selected === selected && focus.pointings === pointings)) return;
      ({ selected, pointings } = focus);
      if (row.matches(".gl-hidden")) search.value = "";
      for (const name of ancestors(selected)) opened.set(name, true);
      if (row.matches(".gl-hidden")) refold();
      this.reveal();
    },
    // Not scrollIntoView, which would move the notebook too.
    reveal() {
      const row = nodes.get(selected);
      const top = row ? row.offsetTop - list.scrollTop : 0;
      if (row && (top < 0 || top + row.offsetHeight > list.clientHeight)) {
        list.scrollTop = row.offsetTop - list.clientHeight / 2;
      }
    },
    neighbour(by) {
      const shown = rows.filter((row) => !nodes.get(row.name).matches(".gl-hidden"));
      const next = shown[shown.findIndex((row) => row.name === selected) + by];
      if (next) send("select", { layer: next.name });
    },
  };
}

function makePalette(send) {
  const menu = h("select", { ariaLabel: "Layer to add" });
  const add = (inside) => () => {
    const own = menu.selectedOptions[0].parentNode.label === "Your own";
    send("add", { kind: menu.value, own, inside });
  };
  const inside = h("button", { onclick: add(true), title: "At the end of the selected block" }, "Add inside");
  const after = h("button", { onclick: add(false), title: "After the selected layer" }, "Add");
  const hint = h(".hint", {}, withCode("For a layer of your own, write `lab = gl.Lab(…)`, then `lab.add(layer)`"));
  const node = h(".palette", {}, menu, after, inside, hint);
  let drawn = null;
  return {
    node,
    draw(offer, form) {
      flag(node, "hidden", !offer);
      flag(inside, "hidden", !form?.block);
      if (!offer || JSON.stringify(offer) === drawn) return;
      drawn = JSON.stringify(offer);
      const groups = Object.entries({ ...offer.builtin, "Your own": offer.own }).filter(([, kinds]) => kinds.length);
      fill(menu, groups.map(([label, kinds]) => h("optgroup", { label }, kinds.map((kind) => option(kind)))));
    },
  };
}

function makeForm(send) {
  const node = h(".form");
  let form = null;
  let inputs = new Map();

  function input(name, choices, onchange) {
    const field = choices
      ? h("select", {}, option(""), choices.map((choice) => option(choice)))
      : h("input", { type: "text", spellcheck: false });
    const commit = () => {
      // The browser also reports a change as the field is taken away, when the form is another layer's.
      if (!form || inputs.get(name) !== field || field.value === field.dataset.sent) return;
      field.dataset.sent = field.value;
      onchange(field.value);
    };
    // JupyterLab cancels the input event through which Enter would commit the text.
    Object.assign(field, { name, onchange: commit, onkeydown: ({ key }) => void (key === "Enter" && commit()) });
    inputs.set(name, field);
    return h("label", {}, h("span", { title: name }, name), field);
  }

  function build() {
    inputs = new Map();
    const { key } = form;
    const tool = (label, title, action, options = {}) => {
      // By the second click of a double click, the form may be the next layer's.
      const onclick = ({ detail }) => void ((action !== "remove" || detail < 2) && send(action, { key, ...options }));
      return h("button", { title, ariaLabel: title, onclick }, label);
    };
    const tools = "key" in form && [
      tool("↑", "Move up", "move_layer", { by: -1 }),
      tool("↓", "Move down", "move_layer", { by: 1 }),
      tool("Remove", "Remove", "remove"),
    ];
    const fields = form.fields.map(({ name, choices }) =>
      input(name, choices, (text) => send("set_argument", { key, argument: name, text })),
    );
    const dtype = input("run in", DTYPES, (it) => send("set_layer_dtype", { layer: form.name, dtype: it || null }));
    fill(node, h(".form-head", {}, h("b"), tools), h(".fields", {}, fields, dtype));
  }

  return {
    node,
    draw(next) {
      const same = (it) => it && [it.key, it.kind].join();
      const rebuild = next && same(next) !== same(form);
      form = next;
      flag(node, "hidden", !form);
      if (!form) return;
      if (rebuild) build();
      node.querySelector("b").textContent = `${form.name || "(model)"} ${form.kind ?? ""}`;
      for (const { name, text, hint } of [...form.fields, { name: "run in", text: form.dtype, hint: "as tested" }]) {
        const field = inputs.get(name);
        if (field.options) field.options[0].textContent = hint;
        else field.placeholder = hint;
        // A redraw must not undo what is being typed.
        if (field.dataset.text !== `${form.name} ${text}` || document.activeElement !== field) {
          field.value = field.dataset.sent = text;
        }
        field.dataset.text = `${form.name} ${text}`;
        flag(field, "default", !text);
      }
    },
  };
}

function render({ model, el }) {
  const send = sender(model);
  const [tree, palette, form] = [makeTree(send), makePalette(send), makeForm(send)];
  const arrows = [h("span.mark", { title: "Forward" }, "→"), h("span.mark", { title: "Backward" }, "←")];
  el.classList.add("gl-layers");
  el.replaceChildren(h(".list-head", {}, tree.search, arrows), tree.list, tree.legend, palette.node, form.node);
  takeKeys(el, send, { ArrowUp: () => tree.neighbour(-1), ArrowDown: () => tree.neighbour(1) });

  const point = () => {
    const focus = model.get("focus");
    palette.draw(model.get("listing").menu, focus.form);
    form.draw(focus.form);
    tree.point(focus);
  };
  const draw = () => {
    tree.draw(model.get("listing"));
    point();
  };
  draw();
  const resized = new ResizeObserver(() => tree.reveal());
  resized.observe(tree.list);
  const stop = follow(model, { listing: draw, focus: point });
  return () => (stop(), resized.disconnect());
}

export default mounted(render);
