general:
  algorithm: {learning_rate: {start: 1e-3, end: 0}}
  model: {preprocessors: [normalize]}
environments: {}
