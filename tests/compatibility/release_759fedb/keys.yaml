keys:
  - key: change-me    # to the output of: openssl rand -hex 32
    tenant: operators
    admin: true
  - sha256: 2bb80d537b1da3e38bd30361aa855686bde0eacd7162fef6a25fe97bf527a25b  # printf %s KEY | sha256sum
    tenant: support
    weight: 2
    requests_per_minute: 600
    models: [vision]
