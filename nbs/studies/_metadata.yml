code-fold: true
code-summary: code
