project:
  type: website
  output-dir: _docs

format:
  html:
    theme: cosmo
    toc: true
    html-math-method: mathml
    code-overflow: wrap
    grid: {body-width: 1000px}

website:
  title: fourierdg
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - index.ipynb
      - section: The reading path
        contents:
          - methods/00_the_problem.ipynb
          - methods/01_fourier.ipynb
          - methods/02_sam.ipynb
          - methods/03_consistency.ipynb
          - findings/00_judging.ipynb
          - findings/01_sam.ipynb
          - methods/04_subspace.ipynb
          - methods/05_covariance.ipynb
          - methods/06_upper_bound.ipynb
          - findings/02_mgfa.ipynb
      - {section: Guides, contents: guides/*.ipynb}
      - {section: Experiments, contents: experiments/*.ipynb}
      - section: Parts and other methods
        contents:
          - methods/07_parts.ipynb
          - methods/08_papers.ipynb
          - methods/09_baselines.ipynb
          - auto: methods/1*.ipynb
