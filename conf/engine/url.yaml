name: url
