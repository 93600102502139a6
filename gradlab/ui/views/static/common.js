// Shared by every view. Python puts this file in front of the view's own.

const MARKS = { error: "✖", warning: "!", unjudged: "?", clean: "✓" };

// library.js resolves this, for all the Labs on the page.
const plotly = (globalThis.gradlabPlotly ??= {});
plotly.loaded ??= new Promise((resolve) => (plotly.resolve = resolve));

// Children are nodes or text, never markup.
function h(spec, properties = {}, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = Object.assign(document.createElement(tag || "div"), properties);
  node.classList.add(...classes.filter(Boolean).map((name) => `gl-${name}`));
  fill(node, ...children);
  return node;
}

function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
}

function flag(node, name, on) {
  node.classList.toggle(`gl-${name}`, Boolean(on));
}

function withCode(sentence) {
  return sentence.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));
}

function option(value, label = value) {
  return h("option", { value }, label);
}

function sender(model) {
  return (action, options = {}) => model.send({ action, options });
}

// Calls each handler when its trait changes. Returns a function that stops this.
function follow(model, handlers) {
  const entries = Object.entries(handlers);
  for (const [name, handler] of entries) model.on(`change:${name}`, handler);
  return () => entries.forEach(([name, handler]) => model.off(`change:${name}`, handler));
}

function takeKeys(node, send, more = {}) {
  // Presses that come faster than they can be drawn are sent as one.
  let waiting = 0;
  let timer = null;
  const flush = () => {
    timer = waiting ? setTimeout(flush, 80) : null;
    if (waiting) send("move", { by: waiting });
    waiting = 0;
  };
  const move = (by) => {
    waiting += by;
    if (timer === null) flush();
  };
  const keys = {
    ArrowRight: () => move(1),
    ArrowLeft: () => move(-1),
    Home: () => send("go", { index: 0 }),
    End: () => send("go", { index: Number.MAX_SAFE_INTEGER }),
    n: () => send("next_finding"),
    i: () => send("step_into"),
    o: () => send("step_out"),
    ...more,
  };
  node.tabIndex = 0;
  node.dataset.lmSuppressShortcuts = "true";
  node.addEventListener("keydown", (event) => {
    // The attribute above keeps Escape from JupyterLab too, so hand the focus back ourselves.
    if (event.key === "Escape") return (node.closest(".jp-Cell") ?? document.body).focus();
    const action = keys[event.key] ?? keys[event.key.toLowerCase()];
    const typing = event.target.matches("input, select");
    if (!action || typing || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    event.stopPropagation();
    action();
  });
}
