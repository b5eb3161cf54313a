from draftmesh.v1.common_pb2 import Open
from verifier_svc.pooling.queue import Text, TextQueue


def add(queue, request_id, *lengths, **fields):
    texts = [
        Text(Open(request_id=request_id, prompt_token_ids=[0] * n, **fields), None) for n in lengths
    ]
    for text in texts:
        queue.add(text)
    return texts


def test_a_batch_is_bounded_in_rows_and_texts_but_takes_one_long_text():
    texts = add(queue := TextQueue(), "a", 4, 6, 30, 1, 1, 1, 1)
    assert [queue.take(10, 3) for _ in range(5)] == [
        texts[:2],
        texts[2:3],
        texts[3:6],
        texts[6:],
        [],
    ]


def test_a_query_does_not_wait_for_a_bulk_of_documents():
    documents = add(queue := TextQueue(), "bulk", *[10] * 50)
    assert queue.take(30, 9) == documents[:3]
    [query] = add(queue, "query", 5)
    assert query in queue.take(30, 9)
    [urgent] = add(queue, "urgent", 30, priority=-1)
    assert queue.take(30, 9) == [urgent]


def test_a_closed_text_never_runs_and_a_suspect_runs_alone():
    first, closed = add(queue := TextQueue(), "a", 1, 1)
    [suspect], [last] = add(queue, "a", 1, alone=True), add(queue, "a", 1)
    queue.discard(closed)
    assert [queue.take(9, 9) for _ in range(3)] == [[first], [suspect], [last]]
    queue.discard(last)
    assert not queue
