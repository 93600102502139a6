"""The state as rows, figures and text. All of it is plain JSON, without NaN or Inf."""
