# Each key becomes an environment variable of the workers and the runner.
# Fill in a copy outside version control.
apiVersion: v1
kind: Secret
metadata:
  name: findling-storage
  namespace: findling
stringData:
  AWS_ACCESS_KEY_ID: replace-me
  AWS_SECRET_ACCESS_KEY: replace-me
  AWS_DEFAULT_REGION: us-east-1
  # For anything but Amazon S3:
  # AWS_ENDPOINT_URL: https://s3.example.com
