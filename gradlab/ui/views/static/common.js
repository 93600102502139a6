// Shared by every view. Python puts this file in front of the view's own.

const MARKS = { error: "✖", warning: "!", unjudged: "?", affected: "≈", clean: "✓" };
const MEANINGS = {
  error: "a fault",
  warning: "a warning",
  unjudged: "could not be judged",
  affected: "correct, but its inputs are far off",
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
  // A line must not break at the minus sign of 1e-7.
  const whole = (words) => words.split(/([\d.]+e-\d+%?)/).map((part, index) => (index % 2 ? h("span.number", {}, part) : part));
  return sentence.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : whole(part)));
}

function option(value, label = value) {
  return h("option", { value }, label);
}

function sender(model) {
  return (action, options = {}) => model.send({ action, options });
}

// Calls each handler when its trait changes. Returns a function that stops this.
// Changes that come faster than they can be drawn are drawn once, so the page never falls behind.
function follow(model, handlers) {
  const due = new Set();
  const flush = () => Object.keys(handlers).filter((name) => due.delete(name)).forEach((name) => handlers[name]());
  const entries = Object.keys(handlers).map((name) => [
    `change:${name}`,
    () => {
      if (!due.size) setTimeout(flush);
      due.add(name);
    },
  ]);
  for (const [event, handler] of entries) model.on(event, handler);
  return () => {
    due.clear();
    entries.forEach(([event, handler]) => model.off(event, handler));
  };
}

// The plain widget that carries a script's state and messages.
function channelOf(script) {
  return script.widget_manager.get_model(script.get("channel"));
}

// anywidget never calls `render` if the page is busy for 2 s as a widget loads, but it does call `initialize`.
// So each view starts from there, and draws into a plain element that Python has put in its place.
function mounted(render) {
  return {
    async initialize({ model: script }) {
      const model = await channelOf(script);
      const [places, stops] = [document.getElementsByClassName(`gl-place-${model.model_id}`), new Map()];
      const mount = () => {
        for (const el of [...places].filter((el) => !stops.has(el))) stops.set(el, render({ model, el }));
      };
      const observer = new MutationObserver(mount);
      observer.observe(document.body, { childList: true, subtree: true });
      mount();
      return () => {
        observer.disconnect();
        stops.forEach(async (stop) => (await stop)());
      };
    },
  };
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
    // In a field, that only commits the text: running the cell would replace the Lab.
    const inField = event.target.matches("input");
    if (event.key === "Enter" && !inField && (event.shiftKey || event.ctrlKey || event.metaKey || event.altKey)) {
      event.preventDefault();
      event.stopPropagation();
      cell.focus();
      return void cell.dispatchEvent(new KeyboardEvent("keydown", event));
    }
    const action = keys[event.key] ?? keys[event.key.toLowerCase()];
    // The Model menu keeps the focus after a choice, and must not take a key for the start of a name.
    const typing = inField || event.target.matches(":not(.gl-field-model) > select");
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
