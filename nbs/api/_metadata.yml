code-fold: show
code-summary: code
