# From the project's root: docker build -f deploy/Dockerfile -t millrace:0.2.0 .
FROM node:26-slim AS build
WORKDIR /opt/millrace
COPY package.json package-lock.json ./
RUN npm ci --ignore-scripts
COPY dsl dsl
COPY src src
COPY scripts/build.mjs scripts/
RUN node scripts/build.mjs --no-types
# The drivers are optional peer dependencies, but the image requires them. The lock file still pins their versions.
RUN npm pkg set --json \
    dependencies="$(node -p 'const p = require("./package.json"); JSON.stringify({ ...p.dependencies, ...p.peerDependencies })')" \
  && npm pkg delete devDependencies peerDependencies peerDependenciesMeta \
  && npm prune --ignore-scripts

FROM node:26-slim
# tini reaps the orphaned processes of a killed job.
RUN apt-get update && apt-get install -y --no-install-recommends tini && rm -rf /var/lib/apt/lists/* \
  && install -d -o node -g node /var/lib/millrace \
  && ln -s /opt/millrace/dist/cli.cjs /usr/local/bin/millrace
COPY --from=build /opt/millrace/package.json /opt/millrace/
COPY --from=build /opt/millrace/node_modules /opt/millrace/node_modules
COPY --from=build /opt/millrace/dist /opt/millrace/dist
# A numeric ID lets Kubernetes verify that the user is not root.
USER 1000:1000
WORKDIR /var/lib/millrace
EXPOSE 7420
ENTRYPOINT ["tini", "--", "millrace"]
CMD ["--help"]
