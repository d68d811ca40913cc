"""`describe` finds the keys and times of databases in the usual conventions, and its graph.yaml works as it is."""

import random
import re
from datetime import date, timedelta

import numpy as np
import pyarrow as pa
import pytest
import yaml

import graphshard as gs
from graphshard.common.yaml_files import read_yaml
from graphshard.partition.describe import key_sets
from graphshard.partition.describe.names import Name, TimeRole
from graphshard.partition.store.manifest import NEVER, read_manifest
from graphshard.partition.store.part import Part
from tests.databases import described, export, keys_of, sqlite_file, times_of
from tests.support import DATA, cut, needs_data, read_back

# A table is `name rows: column, ...`, and a column is `name kind`. The kinds are `id`; `>table` for a key, and
# `>table?` for one with gaps; a year for dates in it, and `=year` for one date; `unix`; `small` for 1 to 3; `text`.
CONVENTIONS = {
    "Sakila": (
        """
        actor 20: actor_id id, name text, last_update =2006
        language 3: language_id id, name text, last_update =2006
        film 30: film_id id, language_id >language, original_language_id >language?, length small, last_update =2006
        film_actor 60: actor_id >actor, film_id >film, last_update =2006
        store 3: store_id id, manager_staff_id >staff, last_update =2006
        staff 4: staff_id id, store_id >store, last_update =2006
        customer 25: customer_id id, store_id >store, active small, create_date 2007, last_update 2008
        rental 90: rental_id id, rental_date 2005, film_id >film, customer_id >customer, return_date 2006
        """,
        {"rental": "rental_date"},
    ),
    "Northwind": (
        """
        Employees 9: EmployeeID id, BirthDate 1950, HireDate 1992, ReportsTo >Employees?
        Shippers 3: ShipperID id, CompanyName text
        Products 20: ProductID id, ReorderLevel small, UnitsOnOrder small
        Orders 50: OrderID id, EmployeeID >Employees, RequiredDate 1997, OrderDate 1996, ShipVia >Shippers
        Order Details 99: OrderID >Orders, ProductID >Products, Quantity small
        """,
        {"Employees": "HireDate", "Orders": "OrderDate"},
    ),
    "TPC-H": (
        """
        nation 5: n_nationkey id, n_name text, n_comment text
        customer 20: c_custkey id, c_name text, c_nationkey >nation
        supplier 20: s_suppkey id, s_name text, s_nationkey >nation
        orders 40: o_orderkey id, o_custkey >customer, o_orderdate 1995, o_shippriority small
        lineitem 99: l_orderkey >orders, l_suppkey >supplier, l_linenumber small, l_shipdate 1996, l_commitdate 1996
        """,
        {"orders": "o_orderdate"},
    ),
    "Rails": (
        """
        users 20: id id, label text, split small, updated_at 2024, created_at 2020, last_sign_in_at 2024
        categories 6: id id, parent_id >categories?, sort_order small, orders_count small
        orders 50: id id, user_id >users, order_number small, paid_at 2023, created_at 2022, updated_at 2024
        categories_users 30: category_id >categories, user_id >users
        comments 40: id id, author_id >users, commentable_id small, commentable_type text, created_at unix
        messages 40: id id, sender_id >users, recipient_id >users, delivered_at 2023
        """,
        {"users": "created_at", "orders": "created_at", "comments": "created_at", "messages": "delivered_at"},
    ),
    "Django": (
        """
        auth_user 20: id id, last_login 2024, date_joined 2020
        shop_tag 6: id id, name text
        shop_orderitem 50: id id, user_id >auth_user, added 2022, modified 2024
        shop_orderitem_tags 60: id id, orderitem_id >shop_orderitem, tag_id >shop_tag
        shop_refund 9: id id, order_item_id >shop_orderitem, created_by_id >auth_user, refunded_on 2023
        """,
        {"auth_user": "date_joined", "shop_orderitem": "added", "shop_refund": "refunded_on"},
    ),
    "RelBench": (
        """
        users 30: Id id, AccountId small, CreationDate 2010
        posts 60: Id id, OwnerUserId >users?, PostTypeId small, ParentId >posts?, CreationDate 2012
        postLinks 20: Id id, RelatedPostId >posts, PostId >posts, CreationDate 2014
        article 9: article_id id, colour text
        transactions 80: t_dat 2015, user_id >users, article_id >article, price small
        """,
        {"users": "CreationDate", "posts": "CreationDate", "postLinks": "CreationDate", "transactions": "t_dat"},
    ),
}


def generate(path, schema, declares_keys):
    """Write a SQLite file. Returns its keys."""
    draw = random.Random(0)
    lines = [re.fullmatch(r"\s*(.+) (\d+): (.*)", line) for line in schema.strip().splitlines()]
    sizes = {line[1]: int(line[2]) for line in lines}

    def cell(kind, row):
        if kind.startswith(">"):
            return None if kind.endswith("?") and row % 3 == 0 else draw.randint(1, sizes[kind.strip(">?")])
        if kind[-4:].isdigit():
            return str(date(int(kind[-4:]), 1, 1) + timedelta(0 if kind[0] == "=" else draw.randrange(300)))
        unix = draw.randrange(1_680_000_000, 1_690_000_000)
        return {"id": row + 1, "small": draw.randint(1, 3), "unix": unix, "text": draw.choice(["a b", "c d"])}[kind]

    keys = set()
    for table, size in sizes.items():
        columns = dict(column.split() for line in lines if line[1] == table for column in line[3].split(", "))
        targets = {name: kind.strip(">?") for name, kind in columns.items() if kind.startswith(">")}
        keys |= {f"{table}.{name} -> {target}" for name, target in targets.items()}
        declared = {name: "PRIMARY KEY" for name, kind in columns.items() if kind == "id"}
        declared |= {name: f'REFERENCES "{target}"' for name, target in targets.items()}
        definitions = ", ".join(f"{name} {declared.get(name, '') if declares_keys else ''}" for name in columns)
        rows = [[cell(kind, row) for kind in columns.values()] for row in range(size)]
        sqlite_file(path, f'CREATE TABLE "{table}" ({definitions})', **{table: rows})
    return keys


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_keys_and_times_are_found_with_and_without_declarations(tmp_path, convention):
    schema, times = CONVENTIONS[convention]
    keys = generate(tmp_path / "declared.db", schema, declares_keys=True)
    generate(tmp_path / "bare.db", schema, declares_keys=False)
    for source in (tmp_path / "bare.db", export(tmp_path / "bare.db", tmp_path / "export"), tmp_path / "declared.db"):
        graph = described(source, tmp_path / "graph.yaml")
        assert keys_of(graph) == keys, source
        assert times_of(graph) == times, source
    joins = {"film_actor", "categories_users", "shop_orderitem_tags", "transactions"}
    assert set(graph.get("edges", {})) == {name for name in joins if f" {name} " in schema}
    manifest = read_manifest(cut(tmp_path / "graph.yaml", tmp_path / "parts"))
    assert not any(kind.labels for kind in manifest.node_types)


def test_what_a_times_name_says():
    names = {
        TimeRole.OWN: "timestamp trip_date TripDateTime tripdate date_of_trip t_dat",
        TimeRole.CREATED: "signup_date signupdate createdAt trip_purchase_timestamp InsertedOn",
        TimeRole.START: "start_time hiredate pickup_datetime",
        TimeRole.LATER: "returned_at trip_cancelled_at ShipDate",
        TimeRole.PLANNED: "due_date trip_end_date valid_to expires_at",
        TimeRole.CHANGED: "last_update lastupdate LastEditDate ModifiedDate update_date date_updated last_trip_date",
        TimeRole.BIRTH: "dob birthdate DateOfBirth birthday born_on",
    }
    for role, listed in names.items():
        columns = Name.of_columns(listed.split())
        found = {column: name.time_role(Name.of_table("trips")) for column, name in columns.items()}
        assert found == dict.fromkeys(columns, role)


def test_keys_and_times_that_would_hide_rows_are_left_out(tmp_path):
    schema = """
    employees 5: id id, hire_date 2020
    customers 30: id id, employee_id >employees?, last_order_id >orders
    orders 90: id id, customer_id >customers, order_date 2022
    holidays 5: id id, date 2030
    """
    generate(tmp_path / "shop.db", schema, declares_keys=True)
    graph = described(tmp_path / "shop.db", tmp_path / "graph.yaml")
    assert keys_of(graph) == {"customers.employee_id -> employees", "orders.customer_id -> customers"}
    assert times_of(graph) == {"orders": "order_date"}
    assert "# last_order_id: orders  # left out" in (tmp_path / "graph.yaml").read_text()
    parts = cut(graph, tmp_path / "parts")
    assert (Part(parts, read_manifest(parts), 0)["node_time"] != NEVER).all()


def test_views_blobs_empty_tables_and_odd_keys(tmp_path):
    script = """
    CREATE TABLE countries (id INTEGER PRIMARY KEY, iso TEXT UNIQUE, flag BLOB, size INT);
    CREATE TABLE people (id INTEGER PRIMARY KEY, home TEXT REFERENCES countries (iso), plan INT REFERENCES plans);
    CREATE TABLE plans (id INTEGER PRIMARY KEY);
    CREATE TABLE passports (person INT PRIMARY KEY REFERENCES people, pages INT);
    CREATE TABLE friends (one INT REFERENCES people, other INT REFERENCES people, PRIMARY KEY (one, other));
    CREATE TABLE visits (person INT REFERENCES people, country TEXT REFERENCES countries (iso), node INT);
    CREATE TABLE schema_migrations (version TEXT PRIMARY KEY);
    CREATE VIEW everyone AS SELECT * FROM people;
    CREATE VIRTUAL TABLE search USING fts5 (words);
    """
    rows = {
        "countries": [(1, "NO", b"\xff\xd8", 5), (2, "NA", b"\xff\xd9", 8)],
        "people": [(1, "NO", None), (2, "NA", None), (3, None, None)],
        "passports": [(3, 32), (1, 48)],
        "friends": [(1, 2), (2, 3)],
        "visits": [(1, "NA", 7), (9, "NA", 7)],
        "schema_migrations": [("1",)],
    }
    remarks = []
    graph = described(sqlite_file(tmp_path / "t.db", script, **rows), remarks=remarks)
    assert [remark.split(":")[0] for remark in remarks] == [
        *("Left out everyone", "Left out plans", "Left out schema_migrations"),
        "Left out the key plan from people to plans",
    ]
    stored = read_back(cut(graph, tmp_path / "parts"))
    assert {(edge.type, edge.src, edge.dst) for edge in stored.edges if not edge.type.startswith("rev_")} == {
        *(("people_home", 1, "NO"), ("people_home", 2, "NA"), ("passports_person", 1, 1), ("passports_person", 3, 3)),
        *(("friends", 1, 2), ("friends", 2, 3)),
        *(("visits_person", 0, 1), ("visits_country", 0, "NA"), ("visits_country", 1, "NA")),
    }
    assert [encoder.column for encoder in stored.manifest.node_types[0].features.encoders] == ["size"]


def test_any_name_stays_text_in_the_yaml_and_its_comments(tmp_path):
    names = ['a"; drop', "no", "007", "x\nnodes: {}", "# y: [z", "null", "é\u2028\x85é", "a|b"]
    script = ""
    for name in names:
        quoted = '"' + name.replace('"', '""') + '"'
        script += f"""CREATE TABLE {quoted} (id PRIMARY KEY, {quoted} REFERENCES {quoted}, "due {quoted[1:]});
        INSERT INTO {quoted} VALUES (1, NULL, '2024-01-01'), (2, 1, '2024-01-02');"""
    graph = described(sqlite_file(tmp_path / "t.db", script), tmp_path / "graph.yaml")
    assert keys_of(graph) == {f"{name}.{name} -> {name}" for name in names}
    assert yaml.safe_load((tmp_path / "graph.yaml").read_text()) == {**graph, "database": "t.db"}
    assert read_yaml(tmp_path / "graph.yaml")["nodes"] == graph["nodes"]
    stored = read_back(cut(tmp_path / "graph.yaml", tmp_path / "parts"))
    assert {(edge.type, edge.src, edge.dst) for edge in stored.edges} >= {(f"{n}_{n}", 2, 1) for n in names}


def test_a_folder_as_people_export_it(tmp_path):
    folder = tmp_path / "export"
    (folder / "Products").mkdir(parents=True)
    files = {
        "Products/part-0.csv": "name,SKU\nnail,A-1\nscrew,A-2\nbolt,A-3\n",
        "Customers.csv": "\ufeffCustomers, as of May\r\n\r\nCustomer ID;Joined;Town\r\n"
        "007;01/02/2020;Oslo\r\n008;03/04/2020;Rome\r\n",
        "orders_2023.csv": ";Who;What;;\nno;customer id;item;date;paid\n"
        "1;007;A-1;25/12/2023;1,5\n2;008;A-2;26/12/2023;2\n",
        "orders_2024.csv": "no;customer id;item;date;paid\n3;007;A-3;01/01/2024;3\n4;\\N;A-1;02/01/2024;4,5\n"
        + "".join(f"{number};008;A-1;03/01/2024;0,5\n" for number in range(5, 40)),
        "labels.csv": "id,time,label,split\n007,2024-01-01,1,train\n",
        "returns.csv": "",
        "README.txt": "Exported on Monday, by the nightly job.\n",
        "budget.xlsx": "",
    }
    for name, text in files.items():
        (folder / name).write_text(text, newline="")
    remarks = []
    graph = described(folder, folder / "graph.yaml", remarks)
    assert keys_of(graph) == {"orders.customer id -> Customers", "orders.item -> Products"}
    assert times_of(graph) == {"Customers": "Joined", "orders": "date"}
    assert [remark.split(":")[0] for remark in remarks] == [
        f"Left out {n}" for n in ("budget.xlsx", "labels", "returns.csv")
    ]

    clock = read_manifest(cut(folder.rename(tmp_path / "moved"), tmp_path / "parts")).clock
    assert clock.format(clock.earliest).startswith("2020-02-01")


def test_a_flawed_id_or_time_is_kept_and_named(tmp_path):
    (tmp_path / "users.csv").write_text("id\n" + "".join(f"{user}\n" for user in [*range(20), 7]))
    (tmp_path / "visits.csv").write_text("user_id,visit_date\n" + "".join(f"{i},{45000 + i}\n" for i in range(20)))
    remarks = []
    graph = described(tmp_path, remarks=remarks)
    assert (keys_of(graph), times_of(graph)) == ({"visits.user_id -> users"}, {"visits": "visit_date"})
    assert "'id' of users has gaps or repeats" in remarks[0]
    assert "spreadsheet's day number" in remarks[1]
    with pytest.raises(gs.InputError, match=r"users\.csv, line (22|9): ID 7 is already at"):
        cut(graph, tmp_path / "parts")


def test_an_edited_file_is_not_replaced(tmp_path):
    generate(tmp_path / "t.db", "nodes 5: id id, parent_id >nodes", declares_keys=False)
    out = tmp_path / "graph.yaml"
    described(tmp_path / "t.db", out)
    written = out.read_text()
    described(tmp_path / "t.db", out)
    out.write_text(written + "val_from: 2024-01-01\n")
    with pytest.raises(gs.InputError, match=r"has been edited.*--force"):
        described(tmp_path / "t.db", out)
    assert out.read_text() == written + "val_from: 2024-01-01\n"
    described(tmp_path / "t.db", out, force=True)
    assert out.read_text() == written


def test_sources_without_a_graph_are_refused_with_the_cause(tmp_path):
    generate(tmp_path / "t.db", "cats 5: id id, age small\ndogs 5: id id, weight small", declares_keys=False)
    (tmp_path / "notes.md").write_text("x")
    for source, message in [
        (tmp_path / "t.db", r"No key joins the tables of .*t\.db \('cats', 'dogs'\)"),
        (tmp_path, r"For its SQLite database, give .*t\.db"),
        (tmp_path / "notes.md", "is no SQLite database"),
        (tmp_path / "absent.db", "does not exist"),
    ]:
        with pytest.raises(gs.InputError, match=message):
            described(source)


@needs_data
def test_formula1_and_movielens_are_described_as_their_examples_are():
    graph = described(DATA / "formula1")
    tables = {"raceId": "races", "driverId": "drivers", "constructorId": "constructors", "circuitId": "circuits"}
    keys = [re.split(r"\.| -> ", key) for key in keys_of(graph)]
    assert len(keys) == 13 and all(tables[column] == target for _, column, target in keys)
    assert times_of(graph) == {table: "date" for table, _, _ in keys}

    graph = described(DATA / "movielens_small")
    assert keys_of(graph) == {
        "edges_user__rates__movie.src -> nodes_user",
        "edges_user__rates__movie.dst -> nodes_movie",
    }
    assert graph["edges"]["edges_user__rates__movie"]["time"] == "timestamp"


def test_keys_are_counted_exactly_in_bounded_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(key_sets, "_HASHES_AT_ONCE", 100)
    draw = np.random.default_rng(0)
    keys = draw.integers(1200, size=2000)
    ids = draw.permutation(1000)
    own, theirs = key_sets.KeySet(tmp_path / "keys"), key_sets.KeySet(tmp_path / "ids")
    for piece in np.split(keys, 4):
        own.add(pa.array([*(f"{key}.0" for key in piece), "\\N"], pa.large_string()))
    for piece in np.split(ids, 4):
        theirs.add(pa.array(piece))
    assert (own.distinct, own.gaps, own.is_unique, theirs.is_unique) == (len(set(keys)), 4, False, True)
    assert own.missing_from(theirs) == (len(set(keys[keys >= 1000])), np.count_nonzero(keys >= 1000))
