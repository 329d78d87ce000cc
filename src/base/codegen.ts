/** Runtime code generation. User-supplied names must be escaped with `quoteString`. */

export const quoteString = (name: string): string => JSON.stringify(name);

/** V8 stores an object literal with this many fields in dictionary mode, but not an object built by a constructor. */
const MIN_SLOW_FIELDS = 128;
const MAX_FAST_FIELDS = 500;
const MAX_CONSTRUCTORS = 64;
/** Shared by all generated code, so that records with the same fields have the same hidden class. */
const constructors = new Map<string, unknown>();

/** Returns a constructor of plain objects. `namesJson` is a JSON array of their field names. */
function getSharedConstructor(namesJson: string): unknown {
  if (!constructors.has(namesJson)) {
    const names: string[] = JSON.parse(namesJson);
    const assignments = names.map((name, i) => `this[${quoteString(name)}] = v${i};`);
    const body = `const Plain = function (${names.map((_, i) => `v${i}`)}) { ${assignments.join(' ')} };
      Plain.prototype = Object.prototype;
      return Plain;`;
    if (constructors.size >= MAX_CONSTRUCTORS) constructors.clear();
    constructors.set(namesJson, evaluateCode({}, body));
  }
  return constructors.get(namesJson);
}

/** One cache per compilation. Without it, eviction from `constructors` could cause a recompilation per record. */
function createConstructorCache(): (namesJson: string) => unknown {
  let cache: Map<string, unknown> | undefined;
  return (namesJson) => {
    cache ??= new Map();
    return cache.get(namesJson) ?? cache.set(namesJson, getSharedConstructor(namesJson)).get(namesJson);
  };
}

/** Returns an object expression for `evaluateCode`. `__proto__` is a computed key, so it does not set the prototype. */
export function generateObjectLiteral(fields: readonly (readonly [name: string, code: string])[]): string {
  const names = fields.map(([name]) => name);
  if (
    names.length >= MIN_SLOW_FIELDS &&
    names.length <= MAX_FAST_FIELDS &&
    !names.some((name) => name in Object.prototype)
  )
    return `new (getConstructor(${quoteString(JSON.stringify(names))}))(${fields.map(([, code]) => code).join(', ')})`;
  const formatKey = (name: string) => (name === '__proto__' ? `[${quoteString(name)}]` : quoteString(name));
  return `{ ${fields.map(([name, code]) => `${formatKey(name)}: ${code}`).join(', ')} }`;
}

type Factory = (...values: unknown[]) => unknown;

const MAX_SHARED_FACTORIES = 512;
const sharedFactories = new Map<string, Factory>();
let compilationCount = 0;

/**
 * Evaluates the function body `body` with the properties of `scope` as variables. Each call compiles a separate copy,
 * so that V8 inlines the user's functions into it. Short-lived callers set `isShared` to reuse compiled code.
 */
export function evaluateCode<T>(scope: Record<string, unknown>, body: string, isShared = false): T {
  const source = `'use strict'; return (${Object.keys(scope).join(', ')}) => { ${body} }`;
  let factory = isShared ? sharedFactories.get(source) : undefined;
  if (!factory) {
    factory = new Function('getConstructor', `${source}\n//# sourceURL=millrace-generated-${compilationCount++}`)(
      createConstructorCache(),
    ) as Factory;
    if (sharedFactories.size >= MAX_SHARED_FACTORIES) sharedFactories.clear();
    if (isShared) sharedFactories.set(source, factory);
  }
  return factory(...Object.values(scope)) as T;
}
