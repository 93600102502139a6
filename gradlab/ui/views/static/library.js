// Loads plotly, once a page.

async function initialize({ model }) {
  if (plotly.loading) return;
  plotly.loading = true;
  const url = URL.createObjectURL(new Blob([model.get("source")], { type: "text/javascript" }));
  import(url).then(() => {
    URL.revokeObjectURL(url);
    plotly.resolve(globalThis.Plotly);
  });
}

export default { initialize };
