// A watch's plot: the loss, the gradient norm and one statistic of each layer, over one axis of steps.

function render({ model, el }) {
  return withPlots({ model, el }, (paint) => {
    const [verdict, findings, tabs] = [h(".verdict.sentence"), h(".findings"), h(".switch")];
    const plots = ["loss", "norm", "by-layer"].map((name) => h(`.plot.${name}`));
    const head = h(".plot-head", {}, h("b", {}, "By layer"), h("span.key", {}, h("i.ink-error", {}, "■"), "NaN or Inf"), tabs);
    el.classList.add("gl-plots", "gl-timeline");
    el.append(verdict, findings, plots[0], plots[1], head, plots[2]);
    const choose = (map) => sender(model)("choose_map", { map });
    const draw = () => {
      const shown = model.get("shown");
      verdict.className = `gl-verdict gl-sentence gl-is-${shown.status}`;
      fill(verdict, h("b", {}, h("i", {}, MARKS[shown.status] ?? "…"), shown.headline));
      fill(findings, shown.findings.map(drawFinding));
      if (tabs.dataset.map !== shown.map) {
        const tab = (map) => h(`button.${map === shown.map ? "chosen" : ""}`, { onclick: () => choose(map) }, map);
        fill(tabs, shown.maps.map(tab));
        tabs.dataset.map = shown.map;
      }
      shown.figures.forEach((figure, index) => {
        if (figure.height) plots[index].style.height = `${figure.height}px`;
        paint(plots[index], figure);
      });
    };
    return { shown: draw };
  });
}

export default mounted(render);
