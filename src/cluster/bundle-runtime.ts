/**
 * The functions that `module-semantics.ts` appends to a bundle. They are source text inside the bundle, so a stored
 * bundle depends on nothing in the worker that runs it.
 */

/**
 * `__millraceCreateScope(filename, searchesWorkerDirectory)` returns Node's module-scope bindings for `filename`.
 * With `searchesWorkerDirectory`, a package is looked up from the working directory first.
 *
 * `__millraceCompileSloppy(source, lineOffset, bindings)` compiles a function outside the bundle's strict mode. It has
 * the bundle's URL and `lineOffset`, so the bundle's source map applies to it.
 */
export const BUNDLE_RUNTIME = `
function __millraceCreateScope(filename, searchesWorkerDirectory) {
  const { createRequire, registerHooks } = process.getBuiltinModule('node:module');
  const { dirname, join } = process.getBuiltinModule('node:path');
  const { pathToFileURL } = process.getBuiltinModule('node:url');
  const workerFile = join(process.cwd(), 'job.mjs');
  filename ??= workerFile;
  const resolveWith = (resolveFrom, specifier) => {
    if (searchesWorkerDirectory && !String(specifier).startsWith('.')) {
      try {
        return resolveFrom(workerFile);
      } catch {}
    }
    return resolveFrom(filename);
  };
  const resolveUrl = (specifier) =>
    resolveWith((parent) => {
      const parentURL = pathToFileURL(parent).href;
      const hooks = registerHooks({ resolve: (name, context, next) => next(name, { ...context, parentURL }) });
      try {
        return import.meta.resolve(specifier);
      } finally {
        hooks.deregister();
      }
    }, specifier);
  const resolvePath = (specifier, options) =>
    resolveWith((parent) => createRequire(parent).resolve(specifier, options), specifier);
  const findOwnModule = (specifier) => {
    const name = __millraceOwnModules.get(specifier);
    return name && globalThis[Symbol.for('millrace.modules')]?.[name];
  };
  const fileRequire = createRequire(filename);
  const require = (specifier) => findOwnModule(specifier) ?? fileRequire(resolvePath(specifier));
  const url = pathToFileURL(filename).href;
  return {
    meta: { __proto__: null, dirname: dirname(filename), filename, main: false, resolve: resolveUrl, url },
    dirname: dirname(filename),
    filename,
    require: Object.assign(require, fileRequire, { resolve: Object.assign(resolvePath, fileRequire.resolve) }),
    import: async (specifier, options) => findOwnModule(specifier) ?? import(resolveUrl(specifier), options),
  };
}
function __millraceCompileSloppy(source, lineOffset, bindings) {
  const { compileFunction } = process.getBuiltinModule('node:vm');
  const options = { filename: import.meta.url, lineOffset };
  return compileFunction('return function ' + source, Object.keys(bindings), options)(...Object.values(bindings));
}
`;
