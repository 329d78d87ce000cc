/** The JSON parser's per-file cache: the keys seen at each JSON path, and the orders in which they occur. */
import { evaluateCode, generateObjectLiteral } from '../../base/codegen.ts';
import { type Fields, getNestedFields } from '../../base/fields.ts';
import type { Chunk } from '../text/chunk.ts';

/** Cache limits. Beyond them the keys are probably data, as in a map keyed by id, and caching does not help. */
const MAX_KEYS = 4096;
const MAX_KEY_BYTES = 256;
const MAX_ORDERS = 16_384;
const MAX_BUILDERS = 256;
/** The number of objects with the same key order after which a builder is compiled for that order. */
const COMPILE_THRESHOLD = 32;

/** The remaining cache capacity for one file. */
export class CacheBudget {
  remainingKeys = MAX_KEYS;
  remainingOrders = MAX_ORDERS;
  remainingBuilders = MAX_BUILDERS;
}

export interface JsonKey {
  name: string;
  /** Index of this key in the parent node's `keys`. */
  id: number;
  hash: number;
  /** The key's bytes, including the closing quote. The last word is zero-padded. */
  words: Int32Array;
  pathNode: JsonPathNode;
  /** The next key in the same hash bucket. */
  next: JsonKey | undefined;
}

type ObjectBuilder = (values: unknown[], from: number) => object;

/** A trie node that represents a prefix of an object's key sequence. */
export class KeyOrder {
  buildObject: ObjectBuilder | undefined = undefined;
  private readonly transitions: (KeyOrder | undefined)[] = [];
  private useCount = 0;

  getTransition({ id }: JsonKey, budget: CacheBudget): KeyOrder | undefined {
    const { transitions } = this;
    if (id < transitions.length && transitions[id] !== undefined) return transitions[id];
    if (budget.remainingOrders <= 0) return undefined;
    budget.remainingOrders -= 1 + Math.max(0, (id - transitions.length) >> 4);
    while (transitions.length < id) transitions.push(undefined);
    transitions[id] = new KeyOrder();
    return transitions[id];
  }

  /** Counts an object with the keys `names[from..to)`, and compiles `buildObject` at `COMPILE_THRESHOLD` uses. */
  recordUse(names: string[], from: number, to: number, budget: CacheBudget): void {
    if (++this.useCount !== COMPILE_THRESHOLD || budget.remainingBuilders-- <= 0) return;
    const fields = names.slice(from, to).map((name, i) => [name, `values[from + ${i}]`] as const);
    this.buildObject = evaluateCode(
      {},
      `return function buildObject(values, from) { return ${generateObjectLiteral(fields)}; };`,
    );
  }
}

/** Returns a mask for the first `byteCount` bytes of a little-endian word. */
const getByteMask = (byteCount: number) => (byteCount >= 4 ? -1 : (1 << (8 * byteCount)) - 1);

function parseName(json: string): string | undefined {
  try {
    return JSON.parse(json);
  } catch {
    return undefined;
  }
}

/** The key cache for the values at one JSON path, such as `items[].price`. */
export class JsonPathNode {
  readonly emptyKeyOrder = new KeyOrder();
  private buckets: (JsonKey | undefined)[] = [undefined];
  private readonly keys: JsonKey[] = [];
  private cachedItemNode: JsonPathNode | undefined = undefined;

  /** If `requiredFields` is undefined, values at this path are validated but not built. */
  constructor(
    readonly requiredFields: Fields | undefined,
    readonly budget: CacheBudget,
  ) {}

  /** The node for array items. Items are not projected: they are built completely or skipped. */
  get itemNode(): JsonPathNode {
    this.cachedItemNode ??= new JsonPathNode(this.requiredFields && 'all', this.budget);
    return this.cachedItemNode;
  }

  /** Returns the key in bytes `[from, to)`, which include the closing quote, or undefined if it cannot be cached. */
  resolveKey(chunk: Chunk, from: number, to: number): JsonKey | undefined {
    const { view } = chunk;
    const lastWordIndex = (to - from - 1) >> 2;
    const lastWord = view.getInt32(from + 4 * lastWordIndex, true) & getByteMask(to - from - 4 * lastWordIndex);
    let hash = lastWord;
    for (let i = 0; i < lastWordIndex; i++)
      hash = (Math.imul(hash, 0x85ebca6b) + view.getInt32(from + 4 * i, true)) | 0;
    hash = Math.imul(hash ^ (hash >>> 15), 0x9e3779b1) >>> 16;
    for (let key = this.buckets[hash & (this.buckets.length - 1)]; key !== undefined; key = key.next) {
      const { words } = key;
      let i = 0;
      if (words.length !== lastWordIndex + 1 || words[lastWordIndex] !== lastWord) continue;
      while (i < lastWordIndex && words[i] === view.getInt32(from + 4 * i, true)) i++;
      if (i === lastWordIndex) return key;
    }
    return this.addKey(chunk, from, to, hash);
  }

  private addKey({ bytes }: Chunk, from: number, to: number, hash: number): JsonKey | undefined {
    const { budget, requiredFields, keys } = this;
    if (budget.remainingKeys === 0 || to - from > MAX_KEY_BYTES) return undefined;
    const name = parseName(bytes.toString('utf8', from - 1, to));
    // Assigning `__proto__` would set the prototype instead of creating a property.
    if (name === undefined || name === '__proto__') return undefined;
    budget.remainingKeys--;
    const words = new Int32Array((to - from + 3) >> 2);
    bytes.copy(new Uint8Array(words.buffer), 0, from, to);
    const pathNode = new JsonPathNode(requiredFields && getNestedFields(requiredFields, name), budget);
    const key = { name, id: keys.length, hash, words, pathNode, next: undefined };
    keys.push(key);
    const needsRehash = 4 * keys.length > this.buckets.length;
    if (needsRehash) this.buckets = Array.from({ length: 8 * this.buckets.length }, () => undefined);
    for (const entry of needsRehash ? keys : keys.slice(-1)) {
      const bucketIndex = entry.hash & (this.buckets.length - 1);
      entry.next = this.buckets[bucketIndex];
      this.buckets[bucketIndex] = entry;
    }
    return key;
  }
}
