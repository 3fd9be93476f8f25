project:
  output-dir: _docs

website:
  title: "lymphoseg"
  site-url: "/"
  description: "Segment, measure and score nuclei in frozen and paraffin histology"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
