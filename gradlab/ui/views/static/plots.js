// Every plot of a Lab, and the inspector of the step under the cursor.

const HEADINGS = {
  error: ["Activations →", "← Gradients"],
  size: ["Activations →", "← Gradients"],
  drift: ["Loss", "Difference between tested and reference"],
  plan: ["Error against memory", ""],
};

// Each layer has three labels: with its kind, without, and only its section. Use the fullest that fit.
function ticks(labels, [from, to], width) {
  const shown = labels.map((_, index) => index).filter((index) => index >= from && index <= to);
  const each = width / (to - from);
  const room = (index, which) => 10 + 6.2 * labels[index][which].length;
  const fit = (which, space) => shown.every((index) => room(index, which) <= space);
  const which = fit(0, each) ? 0 : fit(1, Math.max(each, 60)) ? 1 : 2;
  const tickvals = [];
  let free = -40;
  for (const index of shown) {
    const [middle, half] = [(index - from) * each, room(index, which) / 2];
    const starts = which < 2 || index === shown[0] || labels[index][2] !== labels[index - 1][2];
    if (!starts || middle - half < free || middle + half > width + 14) continue;
    tickvals.push(index);
    free = middle + half;
  }
  return { tickvals, ticktext: tickvals.map((index) => labels[index][which]), ticks: "outside", ticklen: 3 };
}

function key(color, symbol, text, title = "") {
  return h("span.key", { title }, h(`i.ink-${color}`, {}, symbol), text);
}

function legends({ plot, before, buffers, star, checked }) {
  if (plot === "plan") {
    return [[key("own", "●", "measured", "Each point has the layers of those before it too"), key("inherited", "┅", "tolerance")], []];
  }
  if (checked) {
    return [[key("own", "●", "size", "Root mean square")], [key("own", "●", "of outputs"), key("own", "◆", "of parameters")]];
  }
  if (plot === "drift") {
    return [
      [key("own", "●", "tested"), key("inherited", "━", "reference")],
      [key("own", "●", "weights", "All parameters together"), key("inherited", "●", "loss")],
    ];
  }
  const main =
    plot === "size"
      ? [key("own", "●", "tested", "Root mean square"), key("inherited", "━", "reference")]
      : [
          key("own", "●", "own error", "What this layer added, relative to its values"),
          key("inherited", "━", "inherited error", "What it received from the layers before it"),
          key("allowed", "█", "allowed by rounding", "Own error above this is a fault"),
          star && key("error", "★", star, "A fault that the own error does not show. The verdict describes it"),
        ];
  return [
    [main, buffers && key("text", "■", "buffers")],
    [key("text", "●", "of inputs"), key("text", "◆", "of parameters"), before && key("faint", "┅", before, "The run before, in total")],
  ];
}

function table(name, head, rows) {
  const used = (_, column) => rows.some((cells) => cells[column]);
  const cell = (tag, words, column) => used(words, column) && h(`${tag}.${head[column] === "code" ? "code" : ""}`, { title: words }, words);
  const row = (tag, cells) => h("tr", {}, cells.map((words, column) => cell(tag, words, column)));
  return h(`table.${name}`, {}, h("thead", {}, row("th", head)), h("tbody", {}, rows.map((cells) => row("td", cells))));
}

function makeByLayer(send, paint) {
  const tabs = h(".switch");
  const panes = ["forward", "backward"].map((phase) => {
    const [title, legend, plot, cursor] = [h("b"), h("span.legend"), h(`.plot.${phase}`), h(".cursor")];
    const head = h(".plot-head", {}, title, legend, phase === "forward" && tabs);
    return { phase, title, legend, plot, cursor, node: h(".pane", {}, head, h(".frame", {}, cursor, plot)) };
  });
  let figures = { pair: [] };
  let step = null;

  // The cursor lies over the plot, so a step costs no redraw however many layers there are.
  function point() {
    for (const { phase, plot, cursor } of panes) {
      const layout = !["drift", "plan"].includes(figures.plot) && figures.pair.length && step?.phase && plot.layout;
      const [from, to] = layout?.xaxis?.range ?? [0, -1];
      const shown = layout && step.column >= from && step.column <= to;
      flag(cursor, "hidden", !shown);
      if (!shown) continue;
      const each = (layout.width - layout.margin.l - layout.margin.r) / (to - from);
      const width = Math.max(each, 3);
      cursor.style.left = `${layout.margin.l + (step.column - from) * each - width / 2}px`;
      cursor.style.bottom = `${layout.margin.b}px`;
      cursor.style.width = `${width}px`;
      flag(cursor, "here", phase === step.phase);
    }
  }

  function drawPane(pane, index, range) {
    const figure = figures.pair[index];
    flag(pane.plot, "blank", !figure);
    if (!figure) return;
    let { xaxis } = figure.layout;
    if (figure.labels) {
      range ??= xaxis.range;
      xaxis = { ...xaxis, range, ...ticks(figure.labels, range, pane.plot.clientWidth - figure.layout.margin.l - figure.layout.margin.r) };
    }
    paint(pane.plot, { ...figure, layout: { ...figure.layout, xaxis } });
    if (pane.listening || !pane.plot.on) return;
    pane.listening = true;
    pane.plot.on("plotly_click", ({ points }) => {
      if (points[0].customdata !== undefined) send("go", { index: points[0].customdata });
    });
    pane.plot.on("plotly_doubleclick", () => setTimeout(zoom));
    pane.plot.on("plotly_relayout", (change) => {
      if ("xaxis.range[0]" in change) zoom([change["xaxis.range[0]"], change["xaxis.range[1]"]]);
    });
  }

  function zoom(range) {
    panes.forEach((pane, index) => drawPane(pane, index, range));
    point();
  }

  return {
    nodes: panes.map((pane) => pane.node),
    draw(next) {
      figures = { pair: [], plot: "error", ...next };
      const choices = { error: "Error", size: "Size", ...(figures.trained && { drift: "Training" }), ...(figures.planned && { plan: "Plan" }) };
      // A plan has one plot, which takes the room of both.
      flag(panes[1].node, "hidden", figures.plot === "plan");
      panes[0].plot.style.height = figures.plot === "plan" ? "300px" : "";
      const tab = ([plot, label]) =>
        h(`button.${plot === figures.plot ? "chosen" : ""}`, { onclick: () => send("choose_plot", { plot }) }, label);
      fill(tabs, !figures.checked && Object.entries(choices).map(tab));
      legends(figures).forEach((keys, index) => {
        panes[index].title.textContent = HEADINGS[figures.plot][index];
        fill(panes[index].legend, keys);
      });
      zoom();
    },
    point(next) {
      step = next;
      point();
    },
  };
}

function makeInspector(send, paint) {
  const [head, findings, facts, ops, worst] = [h(".step-head"), h(".findings"), h(".facts"), h(".ops"), h(".scroll")];
  const [values, map] = ["histogram", "map"].map((name) => {
    const [title, plot, message, caption] = [h(".card-head"), h(`.plot.${name}`), h(".message"), h(".card-foot")];
    return { title, plot, message, caption, node: h(".card", {}, title, h(".frame", {}, plot, message), caption) };
  });
  const sides = h(".hint");
  const elements = h(".card.elements", {}, h(".card-head", {}, "Worst elements"), worst, sides);
  const cards = h(".cards", {}, values.node, map.node, elements);
  const node = h(".inspector", {}, head, findings, ops, facts, cards);
  let inside = false;

  function drawCard(card, figure, title, caption) {
    const drawn = typeof figure !== "string";
    fill(card.title, title);
    fill(card.message, !drawn && figure);
    fill(card.caption, (caption ?? []).map(([color, text]) => key(color, "■", text, text)));
    flag(card.plot, "blank", !drawn);
    if (drawn) paint(card.plot, figure);
  }

  function axisMenus({ axes, shape }) {
    if (!shape || shape.length < 2) return null;
    const menu = (label, which) => {
      const options = shape.map((length, axis) => option(axis, `${which ? "↔" : "↕"} axis ${axis}`));
      const select = h("select", { ariaLabel: label, title: label }, options);
      select.value = axes[which];
      select.onchange = () => {
        const chosen = Number(select.value);
        const [rows, columns] = chosen === axes[1 - which] ? axes.toReversed() : axes.with(which, chosen);
        send("choose_axes", { rows, columns });
      };
      return select;
    };
    return [menu("Rows", 0), menu("Columns", 1)];
  }

  function drawOps(step) {
    const titles = ["", "operation", "code", "dtype", "shape", "largest finite", "in float64", "NaN/Inf", "error", "source"];
    const rows = step.ops.map((op) => [op.guilty ? MARKS.error : " ", ...op.cells]);
    fill(ops, rows.length > 0 && table("op-table", titles, rows));
    let current = null;
    ops.querySelectorAll("tbody tr").forEach((row, position) => {
      const { index, guilty } = step.ops[position];
      flag(row, "guilty", guilty);
      flag(row, "selected", index === step.op);
      if (index === step.op || (guilty && step.op === null)) current = row;
      row.onclick = () => send("choose_op", { index });
    });
    if (current) ops.scrollTop = current.offsetTop - ops.clientHeight / 2;
    // On a low screen, stepping in would otherwise change nothing in view.
    if (!inside && Number.isInteger(step.op)) ops.scrollIntoView({ block: "nearest" });
    inside = Number.isInteger(step.op);
  }

  function tensorChoice({ tensors, tensor }) {
    const choose = (name) => send("choose_tensor", { name });
    if (tensors.length > 4) {
      const select = h("select", { ariaLabel: "Tensor" }, tensors.map(([name, label]) => option(name, label)));
      return Object.assign(select, { value: tensor, onchange: () => choose(select.value) });
    }
    const button = ([name, label]) => h(`button.${name === tensor ? "chosen" : ""}`, { onclick: () => choose(name) }, label);
    return h(".switch", {}, tensors.map(button));
  }

  return {
    node,
    draw(step) {
      flag(node, "hidden", !step?.title);
      if (!step?.title) return;
      node.dataset.index = step.index;
      const mark = h(`span.mark.is-${step.status}`, {}, MARKS[step.status]);
      const about = h("span.about", {}, step.phase, step.dtype && `, in ${step.dtype}`, step.twin && `. In the reference: ${step.twin}`);
      fill(head, mark, h("b", { title: step.title }, step.title), about, tensorChoice(step));
      const remark = step.remark && h(`.finding.is-${step.status}`, {}, withCode(step.remark));
      fill(findings, step.findings.map(drawFinding), remark);
      const fact = ([label, value, meaning]) => h("span", {}, `${label} `, h("b", {}, value), meaning && ` (${meaning})`);
      fill(facts, (step.facts ?? []).map(fact));
      drawOps(step);
      flag(cards, "hidden", !step.tensor);
      if (!step.tensor) return;
      for (const card of [map.node, elements]) flag(card, "hidden", !step.compared);
      const rows = step.worst;
      fill(worst, rows.length ? table("worst", ["element", "tested", "replay", "reference"], rows) : h(".message", {}, "None to show."));
      fill(sides, rows.length > 0 && step.sides);
      drawCard(values, step.histogram, "Magnitudes", step.counts);
      drawCard(map, step.map, [h("span", {}, "Error map"), axisMenus(step.map)], step.map.caption);
    },
  };
}

function render({ model, el }) {
  const [send, lab] = [sender(model), el.closest(".gl-lab")];
  // The keys work anywhere in the Lab.
  takeKeys(lab, send);
  keepFocus(lab);
  submitOnEnter(lab);
  return withPlots({ model, el }, (paint) => {
    const [byLayer, inspector] = [makeByLayer(send, paint), makeInspector(send, paint)];
    el.classList.add("gl-plots");
    el.append(...byLayer.nodes, inspector.node);
    el.tabIndex = -1;
    // Plotly keeps a click from giving its plot the focus, and the keys need it.
    el.addEventListener("pointerdown", ({ target }) => target.matches("select") || el.focus({ preventScroll: true }));
    return {
      figures: () => byLayer.draw(model.get("figures")),
      step: () => {
        const focused = el.contains(document.activeElement);
        byLayer.point(model.get("step"));
        inspector.draw(model.get("step"));
        if (focused) el.focus({ preventScroll: true }); // the control that had it is gone
      },
      stale: () => flag(el, "stale", model.get("stale")),
    };
  });
}

export default mounted(render);
