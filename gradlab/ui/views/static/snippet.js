// Text with a button that copies it.

function render({ model, el }) {
  const text = h("pre");
  const button = h("button", {}, "Copy");
  button.onclick = async () => {
    getSelection().selectAllChildren(text);
    // A page that is served over plain HTTP from another machine has no clipboard.
    button.textContent = "Press Ctrl+C";
    await navigator.clipboard?.writeText(text.textContent).then(() => (button.textContent = "Copied"));
  };
  const draw = () => {
    text.textContent = model.get("text");
    button.textContent = "Copy";
    flag(el, "hidden", !model.get("text"));
  };
  el.replaceChildren(h(".snippet", {}, text, button));
  draw();
  return follow(model, { text: draw });
}

export default mounted(render);
