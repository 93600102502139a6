// Shared by every view. Python puts this file in front of the view's own.

const MARKS = { error: "✖", warning: "!", unjudged: "?", affected: "≈", clean: "✓" };
const MEANINGS = {
  error: "a fault",
  warning: "a warning",
  unjudged: "not judged",
  affected: "sound, but far off because of its inputs",
  clean: "no fault",
};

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
    const cell = node.closest(".jp-Cell") ?? document.body;
    if (event.key === "Escape") return cell.focus();
    if (event.key === "Enter" && (event.shiftKey || event.ctrlKey || event.metaKey || event.altKey)) {
      event.preventDefault();
      event.stopPropagation();
      cell.focus();
      return void cell.dispatchEvent(new KeyboardEvent("keydown", event));
    }
    const action = keys[event.key] ?? keys[event.key.toLowerCase()];
    const typing = event.target.matches("input, select");
    if (!action || typing || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    event.stopPropagation();
    action();
  });
}

// A button that is clicked often vanishes, and the focus, and so the keys, would go with it.
function keepFocus(lab) {
  const take = () => lab.focus({ preventScroll: true });
  const onclick = ({ target, detail }) => {
    const button = target.closest("button");
    if (button && detail) take();
    else if (button) setTimeout(() => (button.disabled || !button.offsetParent) && take(), 500); // by key
  };
  lab.addEventListener("click", onclick, true);
}

// Enter in a text field presses the button beside it. Captured, since ipywidgets lets no key out of a field.
function submitOnEnter(lab) {
  const onkeydown = ({ key, target }) => {
    if (key !== "Enter" || !target.matches(".gl-field > input")) return;
    target.closest(".gl-group")?.querySelector("button")?.click();
  };
  lab.addEventListener("keydown", onkeydown, true);
}
