// What the views with plots share.

const CONFIG = { displayModeBar: false, showTips: false, doubleClick: "reset" };

// A copy of a figure, with the theme's colours in place of the names of CSS variables.
function themed(value, style, isColor = false) {
  if (typeof value === "string") {
    return isColor && value.startsWith("--gl-") ? style.getPropertyValue(value).trim() : value;
  }
  if (Array.isArray(value)) return value.map((item) => themed(item, style, isColor));
  if (!value || typeof value !== "object") return value;
  return Object.fromEntries(Object.entries(value).map(([key, it]) => [key, themed(it, style, key.includes("color"))]));
}

function drawFinding({ severity, cause, text, source, traceback }) {
  const lines = h("pre", {}, traceback);
  const ontoggle = () => (lines.scrollTop = lines.scrollHeight); // the user's own line is at the end
  return h(
    `.finding.is-${severity}`,
    {},
    h("b", {}, `${MARKS[severity]} ${cause}`),
    source && ` at ${source}`,
    text && [". ", withCode(text)],
    traceback && h("details", { ontoggle }, h("summary", {}, "Traceback"), lines),
  );
}

// Runs a view that has plots. `build(paint)` fills `el`, and returns a handler for each trait.
async function withPlots({ model, el }, build) {
  const Plotly = await plotly.loaded;
  const paint = (plot, figure) => {
    const [width, height] = [plot.clientWidth, plot.clientHeight];
    if (!width) return; // out of sight; it is drawn when it gets a size
    const style = getComputedStyle(el);
    const { data, layout } = themed({ data: figure.data, layout: figure.layout }, style);
    Plotly.react(plot, data, { ...layout, width, height, font: { ...layout.font, family: style.fontFamily } }, CONFIG);
  };
  el.replaceChildren();
  const handlers = build(paint);
  let width = 0;
  const resized = new ResizeObserver(() => {
    if (el.clientWidth && el.clientWidth !== width) Object.values(handlers).forEach((handler) => handler());
    width = el.clientWidth;
  });
  resized.observe(el);
  // JupyterLab hides everything while it swaps themes, so draw when there is a size again.
  const rethemed = new MutationObserver(() => {
    width = 0;
    resized.unobserve(el);
    resized.observe(el);
  });
  rethemed.observe(document.body, { attributeFilter: ["data-jp-theme-name"] });
  const stop = follow(model, handlers);
  return () => {
    stop();
    resized.disconnect();
    rethemed.disconnect();
    el.querySelectorAll(".gl-plot").forEach((plot) => Plotly.purge(plot));
  };
}
